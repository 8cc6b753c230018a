"""Evaluation of a job: its batches, and `--eval`."""

import itertools
import time
from collections.abc import Iterator

from trainmark.benchmarks.reading import open_pipeline, pipeline_options
from trainmark.benchmarks.train.job import Job, checkpoint_folder
from trainmark.benchmarks.train.profiling import rate_multiples
from trainmark.benchmarks.train.steps import synthetic_batches
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Work
from trainmark.core.reporter import Reporter
from trainmark.data import Batch, Dataset
from trainmark.training.evaluation import Evaluator

POLL_SECONDS = 0.2


def evaluator_for(job: Job, data: Dataset | None, report: Reporter) -> Evaluator:
    spec, communicator, (size, channels, *_) = job.spec, job.communicator, job.examples
    if not channels or job.example_batch:
        raise UsageError(f"{spec.model} is not an image classifier, so it cannot be evaluated.")
    count = (
        (spec.eval_batch_size or job.config.batch_size)
        * job.config.plan.worker_count
        // communicator.size
    )
    # Independent ranks hold different models, and rank 0's is the job's.
    ranks = 1 if spec.strategy == "independent" else communicator.size

    def passes(data: Dataset) -> Iterator[Batch]:
        options = pipeline_options(
            spec,
            count,
            size,
            job.loader_threads,
            training=False,
            rank=communicator.rank,
            ranks=ranks,
        )
        while True:
            with open_pipeline(data, options, report, job.trainer.allocate_images) as pipeline:
                yield from pipeline
            if not (spec.eval_batches and pipeline.stats().examples):
                return

    def batches() -> Iterator[Batch]:
        source = passes(data) if data else itertools.cycle(synthetic_batches(job, count))
        limit = spec.eval_batches and spec.eval_batches * communicator.size // ranks
        return itertools.islice(source, limit if communicator.rank < ranks else 0)

    whole = data.size if data and not spec.eval_batches else None
    return Evaluator(
        job.trainer, communicator, batches, (count, size, size, channels), whole, report
    )


def evaluate_checkpoints(job: Job, report: Reporter) -> None:
    """Evaluate the newest checkpoint and, with --eval-follow, each newer one."""
    folder, evaluator = checkpoint_folder(job), evaluator_for(job, job.data, report)
    report.emit(Work(job.unit, rate_multiples(job)))
    timeout, scored, since = job.spec.eval_follow or 0.0, None, pauses.clock()
    while True:
        if newest := folder.share_newest(job.communicator, scored):
            header, state = newest
            job.trainer.load_state(state)
            evaluator.evaluate(header.step, timed=True)
            scored, since = header.step, pauses.clock()
        if job.communicator.exchange(pauses.clock() - since >= timeout)[0]:
            break
        report.progress("Waiting for a new checkpoint")
        time.sleep(POLL_SECONDS)
    if scored is None:
        raise UsageError(f"There is no checkpoint in {folder.path}.")
