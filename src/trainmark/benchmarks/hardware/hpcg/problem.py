"""HPCG's problem as the rules generate it: one level of a rank's box, in natural order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.hardware.halo import Box
from trainmark.kernels import assembly
from trainmark.spec.hardware import HPCG_LEVELS
from trainmark.timing.communicator import Communicator

DIAGONAL = float(assembly.NEIGHBOURS)


@dataclass(frozen=True)
class Problem:
    box: Box
    places: NDArray[np.int32]  # the column of each point of the box and its shell; -1 outside
    width: int  # its own rows, and then other ranks' columns
    columns: NDArray[np.int32]
    values: NDArray[np.float64]
    b: NDArray[np.float64]

    @property
    def coarse_points(self) -> NDArray[Any]:
        return self.places[1:-1:2, 1:-1:2, 1:-1:2].ravel()


def generate_levels(size: tuple[int, ...], communicator: Communicator) -> list[Problem]:
    """From fine to coarse. `size` is X, Y, Z."""
    shapes = [tuple(side >> level for side in reversed(size)) for level in range(HPCG_LEVELS)]
    return [_generate(Box(shape, communicator)) for shape in shapes]


def _generate(box: Box) -> Problem:
    width = rows = math.prod(box.shape)
    places = np.pad(np.arange(rows, dtype=np.int32).reshape(box.shape), 1, constant_values=-1)
    for _, _, shell in box.neighbours():
        part = places[shell]
        part[...] = np.arange(width, width + part.size).reshape(part.shape)
        width += part.size
    slots = rows, assembly.NEIGHBOURS
    columns, values, b = np.empty(slots, np.int32), np.empty(slots), np.empty(rows)
    assembly.generate(places, columns, values, b)
    return Problem(box, places, width, columns, values, b)
