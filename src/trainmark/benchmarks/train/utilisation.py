"""Model FLOP/s utilisation, against the peak that `run matmul` measured."""

from typing import Any

from trainmark.benchmarks import peaks
from trainmark.benchmarks.train.feeds import synthetic_feed
from trainmark.benchmarks.train.job import Job
from trainmark.core.events import Reporter
from trainmark.models import Graph

PASSES_IN_TRAINING = 3  # the backward pass does twice the forward's products


class Utilisation:
    """Reports what the throughput is multiplied by: None without a peak or a count of FLOPs."""

    def __init__(self, job: Job, report: Reporter) -> None:
        self._job, self._report, spec = job, report, job.spec
        self._peak = peaks.Peaks(spec, job.gpu, job.team).of_job(peaks.matmul(spec.precision))
        self._tell(job.model.flops if isinstance(job.model, Graph) else None)

    def finish(self) -> None:
        """Counting a module's FLOPs runs it, so that waits until nothing can be disturbed."""
        job = self._job
        if not self._peak or isinstance(job.model, Graph):
            return
        self._report.progress("Counting FLOPs")
        trainer: Any = job.trainer
        try:
            flops = trainer.forward_flops(next(synthetic_feed(job)).inputs) / job.own_batch
        except Exception as error:  # whatever the user's code does, the rate stands
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._report.note(f"There is no `mfu`, since the FLOPs cannot be counted: {cause}.")
            return
        self._report.metric("flops_per_sample", round(flops), "FLOPs")
        self._tell(flops)

    def _tell(self, flops_per_sample: float | None) -> None:
        job, factor = self._job, None
        if self._peak and flops_per_sample:
            passes = PASSES_IN_TRAINING if job.spec.trains else 1
            flops = flops_per_sample * passes * job.spec.global_batch
            factor = flops / job.work_per_batch / (self._peak * 1e9)
        self._report.emit("shares", factors={"mfu": factor})
