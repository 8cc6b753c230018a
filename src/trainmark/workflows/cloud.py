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
from functools import partial
from typing import TYPE_CHECKING

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch import aws
from trainmark.launch.link import Listener, announce
from trainmark.launch.s3 import Destination
from trainmark.results.store import Store
from trainmark.workflows.measure import check_before_launch

if TYPE_CHECKING:
    from trainmark.launch.ec2.inventory import Rental


class AfterRunError(RunError):
    """What follows the runs failed. They themselves are stored, and can still be shown."""

    def __init__(self, message: str, results: list[Result]) -> None:
        super().__init__(message)
        self.results = results


def _interrupt_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a closed terminal may send several
    raise KeyboardInterrupt


def _catch_endings(restoring: contextlib.ExitStack) -> None:
    """A closed terminal or a cancelled job would end us at once, and leave instances running."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        is_fatal = signal.getsignal(number) == signal.SIG_DFL
        if is_fatal and threading.current_thread() is threading.main_thread():
            restoring.callback(signal.signal, number, signal.signal(number, _interrupt_once))


class Rentals:
    def __init__(self, show: Listener, afterwards: contextlib.ExitStack) -> None:
        self._show, self._afterwards = show, afterwards
        self._held: dict[str, Rental] = {}
        self._failed: dict[str, Exception] = {}  # or each Spec would pay for the same failure

    def get(self, spec: Spec, show: Listener) -> "Rental":
        from trainmark.launch.ec2 import renting

        shape = renting.shape(spec)
        if shape in self._failed:
            raise self._failed[shape]
        if shape in self._held:  # never others in their place: runs on them may be compared
            renting.require_running(self._held[shape], spec)
            return self._held[shape]
        _catch_endings(self._afterwards)
        try:
            self._held[shape] = renting.rent(spec, partial(announce, show))
        except (UsageError, RunError) as error:
            self._failed[shape] = error
            raise
        return self._held[shape]

    def give_back(self, spec: Spec) -> None:
        """No later Spec needs its instances. If they cannot be removed, `end` tries again."""
        from trainmark.launch.ec2.inventory import remove
        from trainmark.launch.ec2.renting import shape

        if not spec.keep and (rental := self._held.get(shape(spec))):
            announce(self._show, f"Removing {rental.id}")
            with contextlib.suppress(RunError):
                remove([rental])
                self._held.pop(shape(spec)).keys.release()

    def end(self) -> None:
        if not self._held:
            return
        from trainmark.launch.ec2.inventory import remove

        ending = [rental for rental in self._held.values() if "kept" not in rental.tags]
        try:
            for rental in self._held.values():
                rental.keys.release()
                if "kept" in rental.tags:  # not as progress, which a terminal wipes
                    end = f"{rental.tags['expires']} or `trainmark cloud down`"
                    print(f"trainmark: {rental.id} keeps running until {end}.", file=sys.stderr)
                else:
                    announce(self._show, f"Removing {rental.id}")
        finally:  # also when there is no terminal left to tell
            remove(ending)


_shared: ContextVar[Rentals | None] = ContextVar("rentals", default=None)


@contextlib.contextmanager
def sharing_instances(show: Listener = lambda event: None) -> Iterator[Rentals]:
    """Inside, Specs with equal cloud options start their instances once. Its end removes them."""
    if outer := _shared.get():
        yield outer
        return
    with contextlib.ExitStack() as afterwards:
        token = _shared.set(rentals := Rentals(show, afterwards))
        try:
            yield rentals
        finally:
            _shared.reset(token)
            rentals.end()


def check_access(specs: Sequence[Spec]) -> None:
    """Name a missing bucket, region or credentials before the first of many runs."""
    for url in {spec.upload for spec in specs if spec.upload}:
        Destination(url).check()
    for region in {spec.region for spec in specs if spec.ec2}:
        aws.client("ec2", region)


@contextlib.contextmanager
def provisioned(spec: Spec, show: Listener) -> Iterator[tuple[Spec, dict[str, object]]]:
    """The Spec with the hosts that were started for it, and facts for the Result's `machine`."""
    if spec.upload:
        Destination(spec.upload).check()
    if not spec.ec2:
        yield spec, {}
        return
    from trainmark.launch.ec2 import renting

    if not (spec.ami or spec.with_ or spec.python or spec.image or isinstance(spec, WatchSpec)):
        # The default AMI has no framework, and any built environment gets the Spec's.
        spec = dataclasses.replace(spec, with_=("numpy",))
    check_before_launch(spec)
    with sharing_instances(show) as rentals:
        rental = rentals.get(spec, show)
        options = renting.ssh_options(rental, spec)
        placed = dataclasses.replace(
            spec,
            host=renting.hosts(rental),
            ssh_option=options,
            rental=rental.id,
            rental_ends=renting.runs_end(rental),
        )
        yield placed, renting.facts(rental, spec)


def upload(spec: Spec, ids: Sequence[str], store: Store) -> None:
    """Copy these runs' folders to --upload, however they ended. RunError if that fails."""
    folders = [store.path / name for name in ids if (store.path / name).is_dir()]
    if not (spec.upload and folders):  # a refused run leaves none, and only host 0 keeps a job's
        return
    try:
        destination = Destination(spec.upload)
        for folder in folders:
            destination.put(folder)
    except (UsageError, RunError, OSError) as error:
        raise RunError(f"{error}\nNothing is lost: see {', '.join(map(str, folders))}.") from None
