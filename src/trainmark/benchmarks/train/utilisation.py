"""Model FLOP/s utilisation, against the peak that `run matmul` measured."""

from trainmark.benchmarks import peaks
from trainmark.benchmarks.train.job import Job
from trainmark.models import Graph

PASSES_IN_TRAINING = 3  # the backward pass does twice the forward's products


def mfu_factor(job: Job) -> float | None:
    """What the throughput is multiplied by; None without a peak or a count of FLOPs."""
    spec = job.spec
    peak = peaks.Peaks(spec, job.gpu, job.team).of_job(peaks.matmul(spec.precision))
    if not (peak and isinstance(job.model, Graph)):
        return None
    flops = job.model.flops * (PASSES_IN_TRAINING if spec.trains else 1) * spec.global_batch
    return flops / job.work_per_batch / (peak * 1e9)
