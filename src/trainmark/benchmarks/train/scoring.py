"""Evaluation of a job: its batches, and `--eval`."""

import time
from collections.abc import Iterator

from trainmark.benchmarks.reading import open_pipeline, pipeline_options
from trainmark.benchmarks.train.job import Job
from trainmark.benchmarks.train.storage import checkpoint_folder
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.data import Batch, Dataset
from trainmark.training.evaluation import Evaluator

POLL_SECONDS = 0.2


def evaluator_for(job: Job, data: Dataset, report: Reporter) -> Evaluator:
    spec, team = job.spec, job.team
    # Independent ranks hold different models, and rank 0's is the job's.
    ranks = 1 if spec.strategy == "independent" else team.size

    def batches() -> Iterator[Batch]:
        if team.rank < ranks:
            shares = {"batch_size": job.own_batch, "rank": team.rank, "ranks": ranks}
            options = pipeline_options(spec, training=False, **shares)
            with open_pipeline(data, options, report, job.trainer.allocate_images) as pipeline:
                yield from pipeline

    shape = (job.own_batch, job.examples.size, job.examples.size, data.channels)
    return Evaluator(job.trainer, team, batches, shape, data.size, report)


def score_checkpoints(job: Job, report: Reporter) -> None:
    """Score the newest checkpoint and, with --eval-follow, each newer one."""
    assert job.data
    folder, evaluator = checkpoint_folder(job), evaluator_for(job, job.data, report)
    report.emit("work", unit=job.unit)
    patience, scored, since = job.spec.eval_follow or 0.0, None, time.monotonic()
    while True:
        if newest := folder.share_newest(job.team, scored):
            header, state = newest
            job.trainer.load_state(state)
            evaluator.score(header.step, timed=True)
            scored, since = header.step, time.monotonic()
        if job.team.exchange(time.monotonic() - since >= patience)[0]:
            break
        report.progress("Waiting for a new checkpoint")
        time.sleep(POLL_SECONDS)
    if scored is None:
        raise UsageError(f"There is no checkpoint in {folder.path}.")
