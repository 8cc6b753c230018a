"""A worker: one fresh process that runs one benchmark, and reports events on a private pipe."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path

from trainmark.core import pauses
from trainmark.core.events import Reporter
from trainmark.frameworks.runtime import import_runtime
from trainmark.machine import linux
from trainmark.spec import BENCHMARKS, make_spec
from trainmark.spec.distributed import DistributedSpec
from trainmark.worker import exit_status


def main() -> None:
    linux.die_with_parent()
    linux.volunteer_for_out_of_memory_kill()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks where we are before it ends a hang
    order = json.load(sys.stdin)
    pauses.attach(order["pauses"])
    for descriptor in (*order["channels"], order["pauses"]):
        os.set_inheritable(descriptor, False)
    own, *for_ranks = (os.fdopen(descriptor, "w") for descriptor in order["channels"])
    report = Reporter(own, order["repeat"], None if for_ranks else 0)
    try:
        spec = make_spec(order["benchmark"], order["options"])
        run = pkgutil.resolve_name(BENCHMARKS[spec.benchmark].run)
        if isinstance(spec, DistributedSpec) and spec.is_distributed:
            report.progress("Loading PyTorch")
            import_runtime(spec)
            from trainmark.worker.ranks import RankSupervisor

            reporters = [
                Reporter(c, order["repeat"], r)
                for c, r in zip(for_ranks, spec.local_ranks, strict=True)
            ]
            failure = RankSupervisor(spec, run, reporters, Path(order["scratch"])).supervise(report)
        else:
            run(spec, report)
            failure = None
    except BaseException as error:
        failure = exit_status.of_exception(error)
    if failure:
        report.emit("failure", status=failure[0], message=failure[1])
    else:
        report.emit("done")
    linux.exit_now()
