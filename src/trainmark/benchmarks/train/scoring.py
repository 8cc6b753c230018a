"""Evaluation of a job: its batches, and `--eval`."""

import time
from collections.abc import Generator

from trainmark.benchmarks.reading import open_pipeline, pipeline_options
from trainmark.benchmarks.train.job import Job
from trainmark.benchmarks.train.storage import checkpoint_folder
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.data import Batch, Dataset
from trainmark.training.evaluation import Evaluator

POLL_SECONDS = 0.2


def evaluator_for(job: Job, data: Dataset, report: Reporter) -> Evaluator:
    options = pipeline_options(job.spec, training=False)

    def batches() -> Generator[Batch, None, None]:
        with open_pipeline(data, options, report, job.trainer.allocate_images) as pipeline:
            yield from pipeline
            if skipped := pipeline.stats().skipped:
                report.note(f"Accuracy leaves out {skipped:,} damaged example(s).")

    return Evaluator(job.trainer, batches, data.size, report)


def score_checkpoints(job: Job, report: Reporter) -> None:
    """Score the newest checkpoint and, with --eval-follow, each newer one."""
    assert job.data
    folder, evaluator = checkpoint_folder(job), evaluator_for(job, job.data, report)
    report.emit("work", unit=job.unit)
    patience, scored, since = job.spec.eval_follow or 0.0, None, time.monotonic()
    while True:
        newest = next(reversed(folder.files()), None)
        if newest and newest != scored:
            try:
                header, state = folder.load(newest)
            except FileNotFoundError:  # the trainer has just replaced it
                continue
            job.trainer.load_state(state)
            evaluator.score(header.step, timed=True)
            scored, since = newest, time.monotonic()
            if not patience:
                return
        elif time.monotonic() - since < patience:
            report.progress("Waiting for a new checkpoint")
            time.sleep(POLL_SECONDS)
        elif scored:
            return
        else:
            raise UsageError(f"There is no checkpoint in {folder.path}.")
