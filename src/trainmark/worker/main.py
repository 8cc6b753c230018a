"""A worker: one fresh process that runs one benchmark, and reports events on a private pipe."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path

from trainmark.core import pauses, turns
from trainmark.core.events import Done
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.core.serialization import from_json
from trainmark.frameworks.runtime import import_runtime
from trainmark.machine import linux
from trainmark.spec import BENCHMARKS, make_spec
from trainmark.spec.distributed import DistributedSpec
from trainmark.worker import WorkerRequest, exit_status


def main() -> None:
    linux.die_with_parent()
    linux.volunteer_for_out_of_memory_kill()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks where we are before it ends a hang
    request = from_json(WorkerRequest, json.load(sys.stdin))
    pauses.attach(request.pauses)
    turns.attach(request.turns)
    for descriptor in request.descriptors:
        os.set_inheritable(descriptor, False)
    own, *for_ranks = (EventWriter(os.fdopen(descriptor, "w")) for descriptor in request.channels)
    report = Reporter(own, request.repeat, None if for_ranks else 0)
    try:
        spec, plan = make_spec(request.benchmark, request.options), request.plan
        plan.check(spec)
        run = pkgutil.resolve_name(BENCHMARKS[spec.benchmark].run)
        if isinstance(spec, DistributedSpec) and plan.is_distributed(spec):
            report.progress("Loading PyTorch")
            import_runtime(spec)
            from trainmark.worker.ranks import RankSupervisor

            reporters = [
                Reporter(writer, request.repeat, rank)
                for writer, rank in zip(for_ranks, plan.local_ranks(spec), strict=True)
            ]
            supervisor = RankSupervisor(spec, plan, run, reporters, Path(request.scratch))
            failure = supervisor.supervise(report)
        else:
            run(spec, plan, report)
            failure = None
    except BaseException as error:
        failure = exit_status.of_exception(error)
    report.emit(failure or Done())
    linux.exit_now()
