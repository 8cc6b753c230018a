"""Rented machines around a run, and the upload after it.

Every run passes through here, so what only these need is imported late.
"""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Facts, Listener, Progress, ignore_event
from trainmark.core.result import Machine, Result
from trainmark.launchers import aws
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.store import RESULT_FILE, Store

if TYPE_CHECKING:
    from trainmark.launchers.ec2.inventory import InstanceGroup


class Destination:
    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        self._s3 = aws.client("s3")

    def check(self) -> None:
        """S3 names a missing bucket or a bad key even to one who may only write to it."""
        with aws.explaining(f"upload to {self.url}"), aws.tolerating("AccessDenied"):
            self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=0)

    def put(self, folder: Path) -> None:
        """`result.json` goes last, so that a run which has it there is whole."""
        files = [file for file in folder.rglob("*") if file.is_file()]
        with aws.explaining(f"upload to {self.url}"):
            for file in sorted(files, key=lambda file: file.name == RESULT_FILE):
                key = self._prefix + file.relative_to(folder.parent).as_posix()
                self._s3.upload_file(str(file), self._bucket, key)


class AfterRunError(RunError):
    """What follows the runs failed. They themselves are stored, and can still be shown."""

    def __init__(self, message: str, results: list[Result]) -> None:
        super().__init__(message)
        self.results = results


def _interrupt_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a closed terminal may send several
    raise KeyboardInterrupt


def _interrupt_on_termination(restoring: contextlib.ExitStack) -> None:
    """A closed terminal or a cancelled job would end us at once, and leave instances running."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        is_fatal = signal.getsignal(number) == signal.SIG_DFL
        if is_fatal and threading.current_thread() is threading.main_thread():
            restoring.callback(signal.signal, number, signal.signal(number, _interrupt_once))


class InstancePool:
    def __init__(self, listener: Listener, afterwards: contextlib.ExitStack) -> None:
        self._listener, self._afterwards = listener, afterwards
        self._held: dict[str, InstanceGroup] = {}
        self._failed: dict[str, Exception] = {}  # or each Spec would pay for the same failure

    def get(self, spec: Spec, listener: Listener) -> "InstanceGroup":
        from trainmark.launchers.ec2 import provisioning

        reuse_key = provisioning.reuse_key(spec)
        if reuse_key in self._failed:
            raise self._failed[reuse_key]
        if reuse_key in self._held:  # never others in their place: runs on them may be compared
            provisioning.require_running(self._held[reuse_key], spec)
            return self._held[reuse_key]
        _interrupt_on_termination(self._afterwards)
        try:
            self._held[reuse_key] = provisioning.provision(
                spec, lambda text: listener(Progress(text))
            )
        except (UsageError, RunError) as error:
            self._failed[reuse_key] = error
            raise
        return self._held[reuse_key]

    def terminate(self, spec: Spec) -> None:
        """No later Spec needs its instances. If they cannot be removed, `end` tries again."""
        from trainmark.launchers.ec2.inventory import remove
        from trainmark.launchers.ec2.provisioning import reuse_key

        if not spec.keep and (instance_group := self._held.get(reuse_key(spec))):
            self._listener(Progress(f"Removing {instance_group.id}"))
            with contextlib.suppress(RunError):
                remove([instance_group])
                self._held.pop(reuse_key(spec)).keys.release()

    def end(self) -> None:
        if not self._held:
            return
        from trainmark.launchers.ec2.inventory import remove

        ending = [
            instance_group
            for instance_group in self._held.values()
            if "kept" not in instance_group.tags
        ]
        try:
            for instance_group in self._held.values():
                instance_group.keys.release()
                if "kept" in instance_group.tags:  # not as progress, which a terminal wipes
                    end = f"{instance_group.tags['expires']} or `trainmark cloud down`"
                    print(
                        f"trainmark: {instance_group.id} keeps running until {end}.",
                        file=sys.stderr,
                    )
                else:
                    self._listener(Progress(f"Removing {instance_group.id}"))
        finally:  # also when there is no terminal left to tell
            remove(ending)


_shared: ContextVar[InstancePool | None] = ContextVar("instances", default=None)


@contextlib.contextmanager
def sharing_instances(listener: Listener = ignore_event) -> Iterator[InstancePool]:
    """Inside, Specs with equal cloud options start their instances once. Its end removes them."""
    if outer := _shared.get():
        yield outer
        return
    with contextlib.ExitStack() as afterwards:
        token = _shared.set(instance_groups := InstancePool(listener, afterwards))
        try:
            yield instance_groups
        finally:
            _shared.reset(token)
            instance_groups.end()


def check_access(specs: Sequence[Spec]) -> None:
    """Name a missing bucket, region or credentials before the first of many runs."""
    for url in {spec.upload for spec in specs if spec.upload}:
        Destination(url).check()
    for region in {spec.region for spec in specs if spec.ec2}:
        aws.client("ec2", region)


@contextlib.contextmanager
def provisioned(spec: Spec, listener: Listener) -> Iterator[tuple[Plan, Facts | None]]:
    """The Spec's Plan, with any hosts that were started for it, and the facts about those."""
    plan = Plan.for_spec(spec)
    if spec.upload:
        Destination(spec.upload).check()
    if not spec.ec2:
        yield plan, None
        return
    from trainmark.launchers.ec2 import provisioning

    paths = plan.paths
    if spec.uses_framework and not (spec.ami or spec.with_ or spec.python or spec.image):
        # The default AMI has no framework, and any built environment gets the Spec's.
        paths = dataclasses.replace(paths, requirements=("numpy",))
    with sharing_instances(listener) as pool:
        group = pool.get(spec, listener)
        plan = dataclasses.replace(
            plan,
            hosts=provisioning.hosts(group),
            ssh_options=provisioning.ssh_options(group, spec),
            instance_group=group.id,
            deadline=provisioning.runs_end(group),
            paths=paths,
        )
        yield plan, Facts(machine=Machine.of(provisioning.facts(group, spec)))


def upload(spec: Spec, results: Sequence[Result], store: Store | None) -> None:
    """Copy these runs' folders to --upload, however they ended. RunError if that fails."""
    folders = [store.path / each.id for each in results if store and store.has(each.id)]
    if not (spec.upload and folders):  # only host 0 keeps a job's
        return
    try:
        destination = Destination(spec.upload)
        for folder in folders:
            destination.put(folder)
    except (UsageError, RunError, OSError) as error:
        raise RunError(f"{error}\nNothing is lost: see {', '.join(map(str, folders))}.") from None
