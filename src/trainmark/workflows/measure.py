"""Run a Spec in fresh processes, and store its Result."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from trainmark.analysis.diagnosis import diagnosed
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, REFUSED, Event
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.core.specs.train import TrainSpec
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch.images import with_hint
from trainmark.launch.launchers import launcher_options
from trainmark.launch.link import Listener, run_agent
from trainmark.results import mlperf
from trainmark.results.build import build_result
from trainmark.results.cost import priced
from trainmark.results.logs import LogReader
from trainmark.results.process import Process
from trainmark.results.store import RunFolder, Store
from trainmark.workflows.watch import run_watched


def measure_points(spec: Spec, store: Store, show: Listener) -> list[Result]:
    """One Result for each point of a sweep. A point that fails does not stop the others."""
    if spec.each and spec.host:
        return _on_each_host(spec, store, show)
    if isinstance(spec, DistributedSpec) and spec.hosts_count == 1 and not spec.host:
        spec = dataclasses.replace(spec, **launcher_options(os.environ, spec.rendezvous))
    return _in_turn(spec, partial(measure, store=store, show=show))


def _in_turn(spec: Spec, measure_one: Callable[[Spec], Result]) -> list[Result]:
    results: list[Result] = []
    for point in _points(spec, results):
        results.append(measure_one(point))
        if results[-1].status == "interrupted":
            break
    return results


def _on_each_host(spec: Spec, store: Store, show: Listener) -> list[Result]:
    """What only some hosts refuse is a failure of theirs; what all refuse is bad input."""
    from trainmark.launch.parallel import all_at_once

    check_before_launch(spec)
    stop, showing = threading.Event(), threading.Lock()
    by_host: dict[str, list[Result]] = {host: [] for host in spec.host}
    refused: list[RunFolder] = []

    def measure_on(host: str, point: Spec) -> Result:
        def show_with_host(event: Event) -> None:
            with showing:
                show(event | {"host": host})

        folder = _recorded(point, store, show_with_host, stop)
        if _refusal(folder) and not _has(folder, "block"):
            refused.append(folder)
        by_host[host].append(_concluded(point, folder))
        return by_host[host][-1]

    alone = {host: dataclasses.replace(spec, host=(host,), each=False) for host in spec.host}
    with contextlib.suppress(KeyboardInterrupt):  # the Results say so
        all_at_once([partial(_in_turn, s, partial(measure_on, h)) for h, s in alone.items()], stop)
    results = [result for own in by_host.values() for result in own]
    if not results:
        raise KeyboardInterrupt
    if len(refused) == len(results):
        for folder in refused:
            folder.discard()
        raise UsageError(_refusal(refused[0]))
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


def _points(spec: Spec, so_far: list[Result]) -> Iterator[Spec]:
    if not (isinstance(spec, DistributedSpec) and spec.each_device and spec.device_index is None):
        yield from spec.points()
        return
    # Only the measured host knows how many devices it has, and its first Result says.
    while not so_far or len(so_far) < so_far[0].machine.get("devices_chosen", 0):
        yield dataclasses.replace(spec, device_index=len(so_far))


def measure(spec: Spec, store: Store, show: Listener) -> Result:
    """Ctrl-C gives a Result too, with the status `interrupted`. Bad input raises UsageError."""
    check_before_launch(spec)
    folder = _recorded(spec, store, show)
    if (refusal := _refusal(folder)) and not _has(folder, "block"):
        folder.discard()
        raise UsageError(refusal)
    result = _concluded(spec, folder)
    if refusal:
        raise UsageError(refusal)
    return result


def _refusal(folder: RunFolder) -> str | None:
    return next((e["message"] for e in folder.events if e.get("status") == REFUSED), None)


def _has(folder: RunFolder, kind: str) -> bool:
    return any(event["event"] == kind for event in folder.events)


def _concluded(spec: Spec, folder: RunFolder) -> Result:
    result = priced(build_result(folder.blank, folder.events), spec.price_per_hour)
    result = diagnosed(with_hint(result, spec.image), folder.events)
    if getattr(spec, "host_rank", 0) and result.status == "ok":
        folder.discard()
        return dataclasses.replace(result, notes=["The job's Result is on host 0."])
    folder.write(result)
    if isinstance(spec, TrainSpec) and spec.mlperf_log and _has(folder, "work"):
        mlperf.write_mlperf_log(Path(spec.mlperf_log).expanduser(), result, folder.events)
    return result


def check_before_launch(spec: Spec) -> None:
    """Find now what would otherwise cost a framework's start-up, or a whole run."""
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


def _recorded(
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
                from trainmark.launch.job import run_job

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
