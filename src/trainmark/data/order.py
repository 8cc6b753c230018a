"""Which examples, and which random numbers, make up each batch.

All ranks share one endless sequence of positions. An example and its random numbers depend only
on the seed and the position, so not on threads, ranks, batch size or where a run was resumed.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from trainmark.data.dataset import Integers
from trainmark.data.options import PipelineOptions

_SHUFFLE, _AUGMENT, _REPLACE = range(3)  # independent streams from one seed
_REPLACEMENT_TRIES = 1000


class Order:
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
