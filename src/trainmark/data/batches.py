"""A pipeline's options, which examples make up each batch, and how a batch is built."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.dataset import ArrayDataset, Integers, Pixels

RESIZE_METHODS = ("nearest", "bilinear", "bicubic", "area")

_MINIMUMS = {
    "batch_size": 1,
    "image_size": 1,
    "seed": 0,
    "rank": 0,
    "ranks": 1,
    "threads": 1,
    "prefetch": 0,
    "start": 0,
    "epochs": 1,
}

_SHUFFLE, _AUGMENT, _REPLACE = range(3)  # independent streams from one seed
_REPLACEMENT_TRIES = 1000

_PADDING = 4
_ROWS_PER_TASK = 256


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one batch."""

    positions: range
    examples: Integers  # a builder overwrites those that it replaces
    draws: NDArray[np.float64]
    images: Pixels

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.positions[part], self.examples[part], self.draws[part], self.images[part])


@dataclass
class FillStats:
    bytes_read: int = 0
    bad: list[int] = field(default_factory=list)


class BatchBuilder(Protocol):
    draws: int  # random numbers for each example
    rows_per_task: int | None  # None: so cheap that handing it to a thread would cost more
    cache_resolution: int | None
    cache_bytes: int | None

    def fill(self, rows: Rows) -> FillStats: ...


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    batch_size: int  # for each rank
    image_size: int
    training: bool
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    threads: int = 1
    prefetch: int = 2
    distortions: bool = False
    resize: str = "bilinear"
    skip_bad: bool = False
    cache: Path | None = None  # the folder that holds cache files
    cold: bool = False
    start: int = 0  # batches already consumed
    epochs: int | None = None  # training only; None is endless

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UsageError(f"{name} must be at least {minimum}, not {value}.")
        if self.rank >= self.ranks:
            raise UsageError(f"rank must be below ranks ({self.ranks}), not {self.rank}.")
        if self.resize not in RESIZE_METHODS:
            raise unknown_name("resize method", self.resize, RESIZE_METHODS)
        if self.epochs is not None and not self.training:
            raise UsageError("epochs is for training only: evaluation is always one pass.")


class BatchSampler:
    """Which examples, and which random numbers, make up each batch.

    All ranks share one endless sequence of positions. An example and its random numbers depend only
    on the seed and the position, so not on threads, ranks, batch size or where a run was resumed.
    """

    def __init__(self, size: int, options: PipelineOptions) -> None:
        self._size, self._options = size, options
        self._shuffled: tuple[int, Integers] = (-1, np.empty(0, np.int64))

    def batches(self) -> Iterator[range]:
        """The positions of each of this rank's batches."""
        options = self._options
        stride = options.batch_size * options.ranks
        passes = options.epochs if options.training else 1
        shared = options.start * stride
        while passes is None or shared < passes * self._size:
            first = shared + options.rank * options.batch_size
            stop = first + options.batch_size
            if positions := range(first, stop if options.training else min(stop, self._size)):
                yield positions
            shared += stride

    def examples(self, positions: range) -> Integers:
        if not self._options.training:
            return np.arange(positions.start, positions.stop, dtype=np.int64)
        parts = []
        for epoch in range(positions[0] // self._size, positions[-1] // self._size + 1):
            base = epoch * self._size
            parts.append(self._shuffle(epoch)[max(positions[0] - base, 0) : positions.stop - base])
        return np.concatenate(parts)

    def draws(self, positions: range, each: int) -> NDArray[np.float64]:
        """A row of `each` uniform numbers in [0, 1) for every position."""
        if not each:
            return np.empty((len(positions), 0))
        bits = np.random.PCG64([self._options.seed, _AUGMENT])
        bits.advance(positions.start * each)
        return np.random.Generator(bits).random((len(positions), each))

    def replacements(self, position: int) -> Iterator[int]:
        """Examples to try, in turn, where the one at this position is bad."""
        generator = np.random.default_rng([self._options.seed, _REPLACE, position])
        return map(int, generator.integers(self._size, size=_REPLACEMENT_TRIES))

    def _shuffle(self, epoch: int) -> Integers:
        if self._shuffled[0] != epoch:
            generator = np.random.default_rng([self._options.seed, _SHUFFLE, epoch])
            self._shuffled = (epoch, generator.permutation(self._size))
        return self._shuffled[1]


class ArrayBatchBuilder:
    """For small images that are already in memory."""

    cache_resolution: int | None = None
    cache_bytes: int | None = None

    def __init__(self, dataset: ArrayDataset, options: PipelineOptions) -> None:
        if options.image_size != dataset.image_size:
            raise UsageError(
                f"{dataset.path} holds {dataset.format} images of {dataset.image_size} pixels, "
                f"which are not resized to {options.image_size}. Choose a model for that size."
            )
        if options.cache is not None or options.cold or options.resize != "bilinear":
            raise UsageError(
                f"--cache, --cold and --resize do not apply to {dataset.path}: "
                f"{dataset.format} is read once and held in memory."
            )
        self._dataset = dataset
        distort = options.training and options.distortions
        self.draws = 3 if distort else 0
        # Handing a small batch to threads costs more than making it.
        large = distort and options.batch_size > _ROWS_PER_TASK
        self.rows_per_task: int | None = _ROWS_PER_TASK if large else None

    def fill(self, rows: Rows) -> FillStats:
        if self.draws:
            self._shift_and_mirror(rows)
        else:
            # The default mode would copy through a temporary array.
            np.take(self._dataset.images, rows.examples, axis=0, out=rows.images, mode="clip")
        return FillStats()

    def _shift_and_mirror(self, rows: Rows) -> None:
        count, side, _, channels = rows.images.shape
        # Each row of pixels is handled as one run of bytes: three at a time is far slower.
        run, margin = side * channels, _PADDING * channels
        images = self._dataset.images.take(rows.examples, axis=0).reshape(count, side, run)
        if self._dataset.mirrorable:
            mirrored = rows.draws[:, 2] < 0.5
            backwards = np.arange(run).reshape(side, channels)[::-1].ravel()
            images[mirrored] = images[mirrored].take(backwards, axis=2)
        padded = np.zeros((count, side + 2 * _PADDING, run + 2 * margin), np.uint8)
        padded[:, _PADDING:-_PADDING, margin:-margin] = images
        top, left = (rows.draws[:, :2] * (2 * _PADDING + 1)).astype(np.intp).T
        windows = sliding_window_view(padded, (1, side, run))
        rows.images[:] = windows[np.arange(count), top, left * channels].reshape(rows.images.shape)
