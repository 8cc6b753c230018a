"""Model FLOP/s utilisation, against the peak that `run matmul` measured."""

from typing import Any

from trainmark.benchmarks import peaks
from trainmark.benchmarks.train.feeds import synthetic_feed
from trainmark.benchmarks.train.job import Job
from trainmark.core.events import Reporter, Shares
from trainmark.models import Graph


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
        self._peak = known.of_job(peaks.matmul(config.precision), report)
        if isinstance(job.model, Graph):
            self._report_flops(
                job.model.flops, job.model.backward_flops, job.model.samples_per_input
            )
        else:
            report.emit(Shares({"mfu": None}))

    def finish(self) -> None:
        """Counting a module's FLOPs runs it, so that waits until nothing can be disturbed."""
        job = self._job
        if not self._peak or isinstance(job.model, Graph):
            return
        self._report.progress("Counting FLOPs")
        trainer: Any = job.trainer
        try:
            forward, backward = trainer.count_flops(*next(synthetic_feed(job))[:2])
        except Exception as error:  # whatever the user's code does, the rate stands
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._report.note(f"There is no `mfu`, since the FLOPs cannot be counted: {cause}.")
            return
        self._report_flops(forward, backward, job.own_batch)

    def _report_flops(self, forward: int, backward: int, samples: int) -> None:
        """The counts are for that many of the samples that the throughput counts."""
        flops = round(forward / samples)
        self._report.metric("flops_per_sample", flops, "FLOPs")
        if self._job.spec.trains:
            flops = round((forward + backward) / samples)
            self._report.metric("training_flops_per_sample", flops, "FLOPs")
        factor = flops / (self._peak * 1e9) if self._peak and flops else None
        self._report.emit(Shares({"mfu": factor}))
