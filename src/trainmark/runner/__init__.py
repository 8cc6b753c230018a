"""All that one Spec asks for: its machines, its points, their explanation and their upload."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trainmark.agent.image_tags import with_hint
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import INTERRUPTION, REFUSED, Event
from trainmark.core.result import Result
from trainmark.diagnosis import diagnosed
from trainmark.interop import mlperf
from trainmark.interop.logs import LogReader
from trainmark.launchers.connection import Listener, run_agent
from trainmark.launchers.external import launcher_options
from trainmark.results.finalize import build_result, priced
from trainmark.results.process import Process
from trainmark.runner.cloud import AfterRunError, provisioned, upload
from trainmark.runner.explain import explained
from trainmark.runner.watch import run_watched
from trainmark.spec.base import Spec
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.train import TrainSpec
from trainmark.spec.watch import WatchSpec
from trainmark.store import RunFolder, Store


def measure(spec: Spec, store: Store, show: Listener) -> Result:
    """Ctrl-C gives a Result too, with the status `interrupted`. Bad input raises UsageError."""
    check_before_launch(spec)
    folder = recorded(spec, store, show)
    if refusal := refused_outright(folder):
        folder.discard()
        raise UsageError(refusal)
    result = concluded(spec, folder)
    if refusal := _refusal(folder):
        raise UsageError(refusal)
    return result


def refused_outright(folder: RunFolder) -> str | None:
    """Why, if that came before any step was measured."""
    return None if _has(folder, "block") else _refusal(folder)


def _refusal(folder: RunFolder) -> str | None:
    return next((e["message"] for e in folder.events if e.get("status") == REFUSED), None)


def _has(folder: RunFolder, kind: str) -> bool:
    return any(event["event"] == kind for event in folder.events)


def concluded(spec: Spec, folder: RunFolder) -> Result:
    result = priced(build_result(folder.blank, folder.events), spec.price_per_hour)
    result = diagnosed(with_hint(result, spec.image), folder.events)
    if getattr(spec, "host_rank", 0) and result.status == "ok":
        folder.discard()
        return dataclasses.replace(result, notes=["The job's Result is on host 0."])
    try:
        folder.write(result)
    except RunError as error:  # its figures can still be printed
        return dataclasses.replace(result, status="failed", error=str(error))
    if isinstance(spec, TrainSpec) and spec.mlperf_log and _has(folder, "work"):
        mlperf.write_mlperf_log(Path(spec.mlperf_log).expanduser(), result, folder.events)
    return result


def check_before_launch(spec: Spec) -> None:
    """Find now what would otherwise cost a framework's start-up, or a whole run."""
    if spec.ec2 and not spec.instance_group:  # or money
        from trainmark.agent.staging import Luggage

        hosts = tuple(f"instance-{number}" for number in range(spec.count))
        spec = dataclasses.replace(spec, host=hosts, instance_group="imagined")
        Luggage(spec)  # refuses files that cannot travel
    if isinstance(spec, WatchSpec):
        LogReader(spec.pattern)  # refuses a bad one
    if isinstance(spec, DistributedSpec) and spec.is_ssh_job and spec.host_rank:
        raise UsageError("The order of --host numbers the hosts, so drop --host-rank.")
    if not isinstance(spec, TrainSpec):
        return
    if spec.graph is None and ":" not in spec.model and not spec.model.endswith(".py"):
        from trainmark.models.registry import find_model  # late: it loads NumPy

        find_model(spec.model)
    if spec.mlperf_log:
        mlperf.require_mlperf_logging()
    for file in filter(None, (spec.trace, spec.mlperf_log)):
        path = Path(file).expanduser()
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UsageError(f"Cannot write {file}: it must be a file in a folder that exists.")


def recorded(
    spec: Spec, store: Store, show: Listener, stop: threading.Event | None = None
) -> RunFolder:
    folder = store.begin(spec)

    def listen(event: Event) -> None:
        folder.record(event)
        show(event)

    repeat = 0
    try:
        for repeat in range(spec.repeats):
            earlier = len(folder.events)
            if isinstance(spec, WatchSpec):
                run_watched(spec, repeat, listen, stop)
            elif isinstance(spec, DistributedSpec) and spec.is_ssh_job:
                from trainmark.launchers.multi_host import run_job

                run_job(spec, repeat, listen)
            else:
                run_agent(spec, repeat, listen, stop)
            if Process(folder.events[earlier:]).failure:
                break
    except KeyboardInterrupt:
        status, message = INTERRUPTION
        folder.record({"event": "failure", "status": status, "message": message, "repeat": repeat})
    except UsageError as error:
        refusal = {"event": "failure", "status": REFUSED, "message": str(error)}
        folder.record(refusal | {"repeat": repeat})
    finally:
        folder.close()
    return folder


def measure_points(spec: Spec, store: Store, show: Listener) -> Iterator[Result]:
    """One Result for each point. One that fails stops no other; an interrupted one comes last."""
    if spec.each:
        return iter(_on_each_host(spec, store, show))
    if isinstance(spec, DistributedSpec) and spec.hosts_count == 1 and not spec.host:
        spec = dataclasses.replace(spec, **launcher_options(os.environ, spec.rendezvous))
    return _in_turn(spec, partial(measure, store=store, show=show))


def _in_turn(spec: Spec, measure_one: Callable[[Spec], Result]) -> Iterator[Result]:
    results: list[Result] = []
    for point in _points(spec, results):
        results.append(result := measure_one(point))
        yield result
        if result.status == "interrupted":
            return


def _points(spec: Spec, so_far: list[Result]) -> Iterator[Spec]:
    if not (isinstance(spec, DistributedSpec) and spec.each_device and spec.device_index is None):
        yield from spec.points()
        return
    # Only the measured host knows how many devices it has, and its first Result says.
    while not so_far or len(so_far) < so_far[0].machine.get("devices_chosen", 0):
        yield dataclasses.replace(spec, device_index=len(so_far))


def _on_each_host(spec: Spec, store: Store, show: Listener) -> list[Result]:
    """What only some hosts refuse is a failure of theirs; what all refuse is bad input."""
    from trainmark.launchers.multi_host import all_at_once, naming_hosts

    check_before_launch(spec)
    stop, show_for = threading.Event(), naming_hosts(show)
    by_host: dict[str, list[Result]] = {host: [] for host in spec.host}
    refused: list[RunFolder] = []

    def measure_on(host: str) -> None:
        def measure_one(point: Spec) -> Result:
            folder = recorded(point, store, show_for(host), stop)
            if refused_outright(folder):
                refused.append(folder)
            return concluded(point, folder)

        alone = dataclasses.replace(spec, host=(host,), each=False)
        by_host[host].extend(_in_turn(alone, measure_one))

    with contextlib.suppress(KeyboardInterrupt):  # the Results say so
        all_at_once([partial(measure_on, host) for host in spec.host], stop)
    results = [result for own in by_host.values() for result in own]
    if not results:
        raise KeyboardInterrupt
    if len(refused) == len(results):
        for folder in refused:
            folder.discard()
        raise UsageError(refused_outright(refused[0]))
    return sorted(_told_apart(results, store), key=lambda result: result.status == "interrupted")


def _told_apart(results: list[Result], store: Store) -> Iterator[Result]:
    """Clones of one machine image may all have one name."""
    pairs = {(result.machine.get("hostname"), result.spec["host"][0]) for result in results}
    names = [name for name, _ in pairs]
    for result in results:
        if (name := result.machine.get("hostname")) and names.count(name) > 1:
            machine = result.machine | {"hostname": f"{name} ({result.spec['host'][0]})"}
            store.rewrite(result := dataclasses.replace(result, machine=machine))
        yield result


def run_spec(
    spec: Spec, store: Store, show: Listener, narrowed: Mapping[str, Any] | None = None
) -> list[Result]:
    """One Result for each point. Bad input raises UsageError; Ctrl-C gives `interrupted`.

    `narrowed` replaces options once the hosts are known, to run only some of the points.
    """
    earlier, found = len(store.begun), None
    try:
        with provisioned(spec, show) as (placed, cloud):
            try:
                placed = dataclasses.replace(placed, **narrowed) if narrowed else placed
                found = _measured(placed, cloud, store, show)
            finally:  # before the instances' removal, which is slow and may fail
                upload(spec, store.begun[earlier:], store)
    except RunError as error:
        raise AfterRunError(str(error), found) if found else error from None
    return found


def _measured(spec: Spec, cloud: dict[str, object], store: Store, show: Listener) -> list[Result]:
    def stored(result: Result, before: Result) -> Result:
        if result != before:
            store.rewrite(result)
        return result

    found = [
        stored(dataclasses.replace(each, machine=each.machine | cloud), each)
        for each in measure_points(spec, store, show)
    ]
    if found[-1].status == "interrupted":
        return found
    return [stored(explained(spec, each, show), each) for each in found]
