"""Evaluation of a job: its batches, and `--eval`."""

import itertools
import time
from collections.abc import Iterator

from trainmark.benchmarks.reading import open_batches, pipeline_options
from trainmark.benchmarks.train.job import Job, checkpoint_folder
from trainmark.benchmarks.train.profiling import rate_multiples
from trainmark.benchmarks.train.steps import synthetic_batches
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Work
from trainmark.core.reporter import Reporter
from trainmark.data import Batch, Dataset
from trainmark.training.evaluation import Evaluator, LanguageEvaluator

POLL_SECONDS = 0.2


def evaluator_for(job: Job, data: Dataset | None, report: Reporter) -> Evaluator:
    spec, (size, channels, *_) = job.spec, job.examples
    if job.unit == "samples":
        raise UsageError(
            f"{spec.model} is not an image classifier or a language model, so it cannot be "
            "evaluated."
        )
    each = spec.eval_batch_size or job.config.batch_size
    count = each * job.config.data_parallel_size // job.data_ranks
    # Independent ranks hold different models, and rank 0's is the job's.
    ranks = 1 if spec.strategy == "independent" else job.data_ranks

    def passes(data: Dataset) -> Iterator[Batch]:
        options = pipeline_options(
            spec, count, size, job.loader_threads, training=False, rank=job.data_rank, ranks=ranks
        )
        while True:
            with open_batches(data, options, report, job.trainer.allocate_images) as pipeline:
                yield from pipeline
            if not (spec.eval_batches and pipeline.stats().examples):
                return

    def batches() -> Iterator[Batch]:
        source = passes(data) if data else itertools.cycle(synthetic_batches(job, count))
        limit = spec.eval_batches and spec.eval_batches * job.data_ranks // ranks
        return itertools.islice(source, limit if job.data_rank < ranks else 0)

    whole = data.size if data and not spec.eval_batches else None
    kind = Evaluator if channels else LanguageEvaluator
    shape = (count, size, size, channels) if channels else (count, size)
    return kind(job.trainer, job.communicator, batches, shape, whole, report)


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
