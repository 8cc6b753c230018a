"""Run one point of a Spec in fresh processes, and store its Result."""

import dataclasses
import os
import threading
from pathlib import Path

from trainmark.analysis.diagnosis import diagnosed
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import INTERRUPTION, REFUSED, Event
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.core.specs.train import TrainSpec
from trainmark.core.specs.watch import WatchSpec
from trainmark.launch.images import with_hint
from trainmark.launch.link import Listener, run_agent
from trainmark.results import mlperf
from trainmark.results.build import build_result
from trainmark.results.cost import priced
from trainmark.results.logs import LogReader
from trainmark.results.process import Process
from trainmark.results.store import RunFolder, Store
from trainmark.workflows.watch import run_watched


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
    if spec.ec2 and not spec.rental:  # or money
        from trainmark.launch.luggage import Luggage

        hosts = tuple(f"instance-{number}" for number in range(spec.count))
        spec = dataclasses.replace(spec, host=hosts, rental="imagined")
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
