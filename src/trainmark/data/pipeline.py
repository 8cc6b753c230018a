"""Batches, in order, prepared ahead of time by threads."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from trainmark.data.batches import (
    ArrayBatchBuilder,
    BatchBuilder,
    BatchSampler,
    FillStats,
    PipelineOptions,
    Rows,
)
from trainmark.data.dataset import ArrayDataset, Dataset, ImageDataset, Integers, Pixels
from trainmark.data.storage import Progress, bytes_from_storage
from trainmark.data.threads import ThreadPool


class Batch(NamedTuple):
    images: Pixels  # N,H,W,C, contiguous, RGB
    labels: Integers  # from 0


@dataclass(frozen=True, kw_only=True)
class PipelineStats:
    examples: int  # delivered to this rank
    passes: float  # over the data set since `start`, by all ranks together
    skipped: int  # distinct bad files and records
    bytes_read: int  # of source or cache, for the delivered batches; 0 for data held in memory
    storage_bytes: int | None  # fetched from storage by the whole process since set-up ended
    cache_resolution: int | None
    cache_bytes: int | None


class Pipeline:
    """An iterator of batches. Each batch is the consumer's to keep.

    `allocate` gives the array that a batch's images are written into. It and `progress` are
    called only from the consumer's thread.
    """

    def __init__(
        self,
        dataset: Dataset,
        options: PipelineOptions,
        *,
        allocate: Callable[[tuple[int, ...]], Pixels] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._dataset, self._options = dataset, options
        self._allocate = allocate or (lambda shape: np.empty(shape, np.uint8))
        self._sampler = BatchSampler(dataset.size, options)
        self._upcoming = self._sampler.batches()
        self._builder = _make_builder(dataset, options, self._sampler, progress)
        self._examples = self._bytes_read = self._batches = 0
        self._bad: set[int] = set()
        self._storage_before = bytes_from_storage()
        self._pending: deque[tuple[Rows, list[Future[FillStats]]]] = deque()
        threaded = self._builder.rows_per_task is not None
        self._depth = options.prefetch if threaded else 0
        self._pool = ThreadPool(options.threads if threaded else 0)
        self._prefetch(self._depth)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Pipeline":
        return self

    def __next__(self) -> Batch:
        try:
            while True:
                batch = self._next_batch()
                if len(batch.labels):
                    return batch
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._upcoming = iter(())
        self._pending.clear()
        self._pool.close()

    def stats(self) -> PipelineStats:
        options, before, now = self._options, self._storage_before, bytes_from_storage()
        passes = self._batches * options.batch_size * options.ranks / self._dataset.size
        return PipelineStats(
            examples=self._examples,
            passes=passes if options.training else min(passes, 1.0),
            skipped=self._dataset.skipped + len(self._bad),
            bytes_read=self._bytes_read,
            storage_bytes=None if before is None or now is None else now - before,
            cache_resolution=self._builder.cache_resolution,
            cache_bytes=self._builder.cache_bytes,
        )

    def _prefetch(self, depth: int) -> None:
        """Start batches until `depth` of them are under way."""
        side, builder = self._options.image_size, self._builder
        for positions in islice(self._upcoming, depth - len(self._pending)):
            count = len(positions)
            rows = Rows(
                positions,
                self._sampler.examples(positions),
                self._sampler.draws(positions, builder.draws),
                self._allocate((count, side, side, self._dataset.channels)),
            )
            tasks = []
            if builder.rows_per_task is not None:
                step = min(builder.rows_per_task, -(-count // self._options.threads))
                for first in range(0, count, step):
                    task = partial(builder.fill, rows[first : first + step])
                    tasks.append(self._pool.submit(task))
            self._pending.append((rows, tasks))

    def _next_batch(self) -> Batch:
        self._prefetch(self._depth + 1)
        if not self._pending:
            raise StopIteration
        rows, tasks = self._pending.popleft()
        # Last first, so that this thread sleeps once and not once a task.
        for task in reversed(tasks):
            task.exception()
        outcomes = [task.result() for task in tasks] or [self._builder.fill(rows)]
        bad = [example for outcome in outcomes for example in outcome.bad]
        images, examples = rows.images, rows.examples
        if bad and not self._options.training:
            good = ~np.isin(examples, bad)
            examples = examples[good]
            images[: len(examples)] = images[good]
            images = images[: len(examples)]
        self._bad.update(bad)
        self._bytes_read += sum(outcome.bytes_read for outcome in outcomes)
        self._examples += len(examples)
        self._batches += 1
        return Batch(images, self._dataset.labels[examples])


def _make_builder(
    dataset: Dataset, options: PipelineOptions, sampler: BatchSampler, progress: Progress | None
) -> BatchBuilder:
    if isinstance(dataset, ArrayDataset):
        return ArrayBatchBuilder(dataset, options)
    assert isinstance(dataset, ImageDataset)
    from trainmark.data.images.batches import ImageBatchBuilder

    return ImageBatchBuilder(dataset, options, sampler, progress)
