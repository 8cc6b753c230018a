"""The costliest operators of a step, for `--explain`."""

import contextlib
import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import Any

from trainmark.benchmarks.train.job import Job
from trainmark.frameworks.profiles import operator_totals
from trainmark.timing.loop import Check, Workload

PROFILED_STEPS, OPERATORS = 3, 10


def profiled(workload: Workload, job: Job) -> Workload:
    """Its first timed step is several under the profiler, so its rate means nothing."""
    counts, seen = itertools.count(), dict[str, Any]()

    def step() -> None:
        if next(counts) == job.spec.warmup:
            seen["operators"] = _costliest(workload, job)
        else:
            workload.step()

    def check() -> Check:
        found = workload.check()
        return Check(found.seen | seen, found.fault)

    return dataclasses.replace(workload, step=step, check=check)


def _costliest(workload: Workload, job: Job) -> list[dict[str, Any]]:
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
        {
            "name": name,
            "share": seconds / whole,
            "seconds": seconds / PROFILED_STEPS,
            "calls": round(calls / PROFILED_STEPS, 1),
        }
        for name, (seconds, calls) in ranked[:OPERATORS]
        if seconds
    ]
