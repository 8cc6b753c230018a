"""The stencil's exact answer, found without sweeping: sine waves are only scaled by a sweep."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.hardware.halo import Box
from trainmark.kernels.interface import CARDINAL, CENTRE, DIAGONAL
from trainmark.spec.hardware import STENCIL_GROWTH

PROBES = 33  # rows, and columns; the first and the last touch other ranks' cells
_WAVES_AT_ONCE = 256


class _Axis(NamedTuple):
    cosines: NDArray[Any]  # of each wave: a cell's two neighbours add up to twice this
    readings: NDArray[Any]  # what each wave of the start adds to each probe, and to their mean


class Answer:
    """A lattice of one rank's cells, and the mean of them all."""

    def __init__(self, box: Box, sweeps: int) -> None:
        self._sweeps, side = sweeps, box.shape[0]
        self._probes = np.unique(np.linspace(0, side - 1, PROBES).astype(int))
        down, across = (self._axis(*each, side) for each in zip(box.origin, box.whole, strict=True))
        self._wanted = np.zeros((len(self._probes) + 1,) * 2)
        for first in range(0, len(down.cosines), _WAVES_AT_ONCE):
            part = slice(first, first + _WAVES_AT_ONCE)
            p, q = down.cosines[part, None], across.cosines
            growth = (CENTRE + 2 * CARDINAL * (p + q) + 4 * DIAGONAL * p * q) / STENCIL_GROWTH
            self._wanted += down.readings[:, part] @ growth**sweeps @ across.readings.T
        self._wanted *= STENCIL_GROWTH**sweeps

    def _axis(self, origin: int, whole: int, side: int) -> _Axis:
        # Nothing travels more than a cell a sweep, so the rest of the job's grid is left out.
        first, end = max(0, origin - self._sweeps), min(whole, origin + side + self._sweeps)
        count, own = end - first, origin - first
        vectors = np.zeros((len(self._probes) + 2, 2 * count + 2))
        vectors[np.arange(len(self._probes)), own + self._probes + 1] = 1
        vectors[-2, own + 1 : own + side + 1] = 1 / side
        vectors[-1, 1 : count + 1] = np.arange(first, end)
        *readings, start = np.fft.rfft(vectors).imag[:, 1:-1] * (2 / (count + 1)) ** 0.5
        cosines = np.cos(np.arange(1, count + 1) * np.pi / (count + 1))
        # The short waves die out, long before the others.
        growth = np.maximum(CENTRE + 2 * CARDINAL + (2 * CARDINAL + 4 * DIAGONAL) * cosines, 0.15)
        alive = (growth / growth[0]) ** self._sweeps > 1e-20
        return _Axis(cosines[alive], (np.array(readings) * start)[:, alive])

    def fault(self, cells: NDArray[Any]) -> str | None:
        got = np.append(cells[np.ix_(self._probes, self._probes)], _mean(cells))
        wanted = np.append(self._wanted[:-1, :-1], self._wanted[-1, -1])
        kind = np.finfo(cells.dtype)
        rounding = 4 * float(kind.eps) * (self._sweeps + 4) * np.abs(wanted)
        allowed = rounding + 1e-11 * np.abs(wanted).max() + 1000 * float(kind.tiny)
        wrong = np.flatnonzero(~(np.abs(got - wanted) <= allowed))
        if not len(wrong):
            return None
        return f"The grid has {got[wrong[0]]:.9g} where {wanted[wrong[0]]:.9g} is right."


def _mean(cells: NDArray[Any]) -> float:
    """By rows, since the sum of them all could overflow."""
    return float(sum((row / np.float64(cells.size)).sum(dtype=np.float64) for row in cells))
