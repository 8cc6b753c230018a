"""A rank's box in a grid of ranks, and the exchange of the shell of points around it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.kernels.interface import Array, Kernels
from trainmark.spec.notation import process_grid
from trainmark.timing.communicator import Communicator

Region = tuple[slice, ...]

# Along one axis of a box with its shell, by the direction of the neighbour.
_EDGE = {-1: slice(1, 2), 0: slice(1, -1), 1: slice(-2, -1)}
_SHELL = {-1: slice(0, 1), 0: slice(1, -1), 1: slice(-1, None)}


class Box:
    """Axes go as NumPy's do, the fastest last."""

    def __init__(self, shape: tuple[int, ...], communicator: Communicator) -> None:
        self.shape, self.communicator = shape, communicator
        self.ranks = process_grid(communicator.size, len(shape))[::-1]
        self._place = np.array(np.unravel_index(communicator.rank, self.ranks))
        self.origin: list[int] = (self._place * shape).tolist()
        self.whole: list[int] = np.multiply(self.ranks, shape).tolist()

    def neighbours(self) -> Iterator[tuple[int, Region, Region]]:
        """Each one's rank, the edge that it needs, and the part of the shell that it fills."""
        for direction in itertools.product((-1, 0, 1), repeat=len(self.shape)):
            place = self._place + direction
            if any(direction) and (place >= 0).all() and (place < self.ranks).all():
                edge, shell = (tuple(each[way] for way in direction) for each in (_EDGE, _SHELL))
                yield int(np.ravel_multi_index(place, self.ranks)), edge, shell


class Halo:
    def __init__(
        self, box: Box, kernels: Kernels, indices: list[tuple[NDArray[Any], NDArray[Any]]]
    ) -> None:
        """`indices` are where each neighbour's edge and shell lie in a flat array."""
        self._communicator, self._parts = box.communicator, {}
        end = 0
        for (rank, *_), (edge, _) in zip(box.neighbours(), indices, strict=True):
            self._parts[rank], end = slice(end, end + edge.size), end + edge.size
        self._edges, self._shell = (
            kernels.upload(np.concatenate([pair[k].ravel() for pair in indices]).astype(np.int64))
            if indices
            else None
            for k in (0, 1)
        )

    def exchange(self, x: Array) -> None:
        if self._parts:
            x[self._shell] = self._communicator.swap(x[self._edges], self._parts)
