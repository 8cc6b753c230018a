"""Batches, in order, prepared ahead of time by threads."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from trainmark.data.arrays import ArrayBatchBuilder
from trainmark.data.batches import BatchBuilder, Filled, Rows
from trainmark.data.dataset import ArrayDataset, Dataset, ImageDataset, Integers, Pixels
from trainmark.data.options import PipelineOptions
from trainmark.data.order import Order
from trainmark.data.progress import Progress
from trainmark.data.storage import bytes_from_storage
from trainmark.data.workers import Workers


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
        self._order = Order(dataset.size, options)
        self._upcoming = self._order.batches()
        self._filler = _choose_filler(dataset, options, self._order, progress)
        self._examples = self._bytes_read = self._batches = 0
        self._bad: set[int] = set()
        self._storage_before = bytes_from_storage()
        self._pending: deque[tuple[Rows, list[Future[Filled]]]] = deque()
        threaded = self._filler.rows_per_task is not None
        self._depth = options.prefetch if threaded else 0
        self._workers = Workers(options.threads if threaded else 0)
        self._begin(self._depth)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Pipeline":
        return self

    def __next__(self) -> Batch:
        try:
            while True:
                batch = self._finish_one()
                if len(batch.labels):
                    return batch
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._upcoming = iter(())
        self._pending.clear()
        self._workers.close()

    def stats(self) -> PipelineStats:
        options, before, now = self._options, self._storage_before, bytes_from_storage()
        passes = self._batches * options.batch_size * options.ranks / self._dataset.size
        return PipelineStats(
            examples=self._examples,
            passes=passes if options.training else min(passes, 1.0),
            skipped=self._dataset.skipped + len(self._bad),
            bytes_read=self._bytes_read,
            storage_bytes=None if before is None or now is None else now - before,
            cache_resolution=self._filler.cache_resolution,
            cache_bytes=self._filler.cache_bytes,
        )

    def _begin(self, depth: int) -> None:
        """Start batches until `depth` of them are under way."""
        side, filler = self._options.image_size, self._filler
        for positions in islice(self._upcoming, depth - len(self._pending)):
            count = len(positions)
            rows = Rows(
                positions,
                self._order.examples(positions),
                self._order.draws(positions, filler.draws),
                self._allocate((count, side, side, self._dataset.channels)),
            )
            tasks = []
            if filler.rows_per_task is not None:
                step = min(filler.rows_per_task, -(-count // self._options.threads))
                for first in range(0, count, step):
                    task = partial(filler.fill, rows[first : first + step])
                    tasks.append(self._workers.submit(task))
            self._pending.append((rows, tasks))

    def _finish_one(self) -> Batch:
        self._begin(self._depth + 1)
        if not self._pending:
            raise StopIteration
        rows, tasks = self._pending.popleft()
        # Last first, so that this thread sleeps once and not once a task.
        for task in reversed(tasks):
            task.exception()
        outcomes = [task.result() for task in tasks] or [self._filler.fill(rows)]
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


def _choose_filler(
    dataset: Dataset, options: PipelineOptions, order: Order, progress: Progress | None
) -> BatchBuilder:
    if isinstance(dataset, ArrayDataset):
        return ArrayBatchBuilder(dataset, options)
    assert isinstance(dataset, ImageDataset)
    from trainmark.data.images.batches import ImageBatchBuilder

    return ImageBatchBuilder(dataset, options, order, progress)
