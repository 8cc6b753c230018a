"""Where a step's time goes: a trace, the costliest operators, and model FLOP/s utilisation."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from trainmark.benchmarks import peaks
from trainmark.benchmarks.train.job import Job
from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.events import OperatorProfile, Shares
from trainmark.core.files import replacing
from trainmark.core.reporter import Reporter
from trainmark.core.result import Operator
from trainmark.frameworks.profiles import operator_totals
from trainmark.models import Graph
from trainmark.timing.loop import Workload

TRACED_STEPS = 3
PROFILED_STEPS, OPERATORS = 3, 10


def report_operators(workload: Workload, job: Job, report: Reporter) -> None:
    """After the timing, since even a finished profile can slow the steps."""
    report.emit(OperatorProfile(_costliest(workload, job)))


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


def rate_multiples(job: Job) -> dict[str, float]:
    workers = job.config.plan.worker_count
    return {"throughput_per_device": 1 / workers} if job.unit == "tokens" else {}


class Utilisation:
    """Reports what the throughput is multiplied by: None without a peak or a count of FLOPs."""

    def __init__(self, job: Job, report: Reporter) -> None:
        self._job, self._report, config = job, report, job.config
        known = peaks.Peaks(
            job.spec,
            job.communicator,
            gpu=job.gpu,
            devices=config.device_count,
            threads=config.threads,
        )
        measured = known.of_job(peaks.matmul(config.precision), report)
        published = job.gpu and peaks.datasheet_flops(
            job.gpu, config.precision, config.device_count, job.communicator
        )
        self._peaks = {"mfu": measured and measured * 1e9, "mfu_datasheet": published}
        if work := job.token_work:
            self._report_flops(work.forward_flops, work.backward_flops, 1)
        elif isinstance(job.model, Graph):
            self._report_flops(job.model.flops, job.model.backward_flops, 1)
        else:
            report.emit(Shares(dict.fromkeys(self._peaks)))

    def finish(self) -> None:
        """Counting a module's FLOPs runs it, so that waits until nothing can be disturbed."""
        job = self._job
        is_wanted = any(self._peaks.values()) or job.unit == "tokens"
        if not is_wanted or job.token_work or isinstance(job.model, Graph):
            return
        self._report.progress("Counting FLOPs")
        trainer: Any = job.trainer
        try:
            forward, backward = trainer.count_flops(*next(synthetic_batches_on_device(job))[:2])
        except Exception as error:  # whatever the user's code does, the rate stands
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._report.note(f"There is no `mfu`, since the FLOPs cannot be counted: {cause}.")
            return
        # For each position, so that `mfu` gives no credit for the work on padding.
        length = job.examples.size if job.unit == "tokens" else 1
        self._report_flops(forward, backward, job.own_batch * length)

    def _report_flops(self, forward: int, backward: int, samples: float) -> None:
        """The counts are for that many of the samples that the throughput counts."""
        flops = round(forward / samples)
        self._report.metric("flops_per_sample", flops, "FLOPs")
        if self._job.spec.trains:
            flops = round((forward + backward) / samples)
            self._report.metric("training_flops_per_sample", flops, "FLOPs")
        factors = {key: flops / p if p and flops else None for key, p in self._peaks.items()}
        self._report.emit(Shares(factors))
