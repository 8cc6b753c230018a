"""Run a Spec in fresh processes, and store its Result."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from trainmark.analysis.diagnosis import diagnosed
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, REFUSED, Event
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.core.specs.train import TrainSpec
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch.launchers import launcher_options
from trainmark.launch.link import Listener, run_agent
from trainmark.results import mlperf
from trainmark.results.build import build_result
from trainmark.results.logs import LogReader
from trainmark.results.process import Process
from trainmark.results.store import RunFolder, Store
from trainmark.workflows.watch import run_watched


def measure_points(spec: Spec, store: Store, show: Listener) -> list[Result]:
    """One Result for each point of a sweep. A point that fails does not stop the others."""
    if isinstance(spec, DistributedSpec) and spec.hosts_count == 1:
        spec = dataclasses.replace(spec, **launcher_options(os.environ, spec.rendezvous))
    results: list[Result] = []
    for point in _points(spec, results):
        results.append(measure(point, store, show))
        if results[-1].status == "interrupted":
            break
    return results


def _points(spec: Spec, so_far: list[Result]) -> Iterator[Spec]:
    if not (isinstance(spec, DistributedSpec) and spec.each_device):
        yield from spec.points()
        return
    # Only the measured host knows how many devices it has, and its first Result says.
    while not so_far or len(so_far) < so_far[0].machine.get("devices_chosen", 0):
        yield dataclasses.replace(spec, device_index=len(so_far))


def measure(spec: Spec, store: Store, show: Listener) -> Result:
    """Ctrl-C gives a Result too, with the status `interrupted`. Bad input raises UsageError."""
    check_before_launch(spec)
    folder = store.begin(spec)
    try:
        _run_processes(spec, folder, show)
    finally:
        folder.close()
    kinds = {event["event"] for event in folder.events}
    refusal = next((e["message"] for e in folder.events if e.get("status") == REFUSED), None)
    if refusal and "block" not in kinds:
        folder.discard()
        raise UsageError(refusal)
    result = diagnosed(build_result(folder.blank, folder.events), folder.events)
    if getattr(spec, "host_rank", 0) and result.status == "ok":
        folder.discard()
        return dataclasses.replace(result, notes=["The job's Result is on host 0."])
    folder.write(result)
    if isinstance(spec, TrainSpec) and spec.mlperf_log and "work" in kinds:
        mlperf.write_mlperf_log(Path(spec.mlperf_log).expanduser(), result, folder.events)
    if refusal:
        raise UsageError(refusal)
    return result


def check_before_launch(spec: Spec) -> None:
    """Find now what would otherwise cost a framework's start-up, or a whole run."""
    if isinstance(spec, WatchSpec):
        LogReader(spec.pattern)  # refuses a bad one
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


def _run_processes(spec: Spec, folder: RunFolder, show: Listener) -> None:
    def listen(event: Event) -> None:
        folder.record(event)
        show(event)

    repeat = 0
    try:
        for repeat in range(spec.repeats):
            earlier = len(folder.events)
            if isinstance(spec, WatchSpec):
                run_watched(spec, repeat, listen)
            else:
                run_agent(spec, repeat, listen)
            if Process(folder.events[earlier:]).failure:
                return
    except KeyboardInterrupt:
        status, message = INTERRUPTION
        folder.record({"event": "failure", "status": status, "message": message, "repeat": repeat})
