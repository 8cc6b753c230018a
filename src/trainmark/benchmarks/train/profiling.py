"""Where a step's time goes: a trace, the costliest operators, and model FLOP/s utilisation."""

import contextlib
import dataclasses
import itertools
import tempfile
from pathlib import Path

from trainmark.benchmarks.train.job import Job
from trainmark.core.events import OperatorProfile, Reporter
from trainmark.core.files import replacing
from trainmark.core.result import Operator
from trainmark.frameworks.profiles import operator_totals
from trainmark.timing.loop import Workload

TRACED_STEPS = 3
PROFILED_STEPS, OPERATORS = 3, 10


def with_profiler(workload: Workload, job: Job, report: Reporter) -> Workload:
    """Its first timed step is several under the profiler, so its rate means nothing."""
    counts = itertools.count()

    def step() -> None:
        if next(counts) == job.spec.warmup:
            report.emit(OperatorProfile(_costliest(workload, job)))
        else:
            workload.step()

    return dataclasses.replace(workload, step=step)


def _costliest(workload: Workload, job: Job) -> list[Operator]:
    """Of rank 0. The others only keep in step with it."""
    with tempfile.TemporaryDirectory() as folder:
        path, leads = Path(folder, "profile"), job.communicator.rank == 0
        with job.trainer.tracing(path) if leads else contextlib.nullcontext():
            for _ in range(PROFILED_STEPS):
                workload.step()
            workload.wait()
        totals = operator_totals(job.spec.framework, path, job.trainer.on_gpu) if leads else {}
    whole = sum(seconds for seconds, _ in totals.values())
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [
        Operator(
            name=name,
            share=seconds / whole,
            seconds=seconds / PROFILED_STEPS,
            calls=round(calls / PROFILED_STEPS, 1),
        )
        for name, (seconds, calls) in ranked[:OPERATORS]
        if seconds
    ]


def write_trace(job: Job, workload: Workload, path: Path, report: Reporter) -> None:
    report.progress(f"Tracing {TRACED_STEPS} more steps")
    with contextlib.ExitStack() as stack:
        if job.communicator.rank == 0:
            stack.enter_context(job.trainer.tracing(stack.enter_context(replacing(path))))
        for _ in range(TRACED_STEPS):
            workload.step()
        workload.wait()
