"""Numba's loops over whole arrays. Unsigned indices spare the test for a negative one."""

from typing import Any

import numpy as np
from numba import njit, prange

_reassociating = njit(parallel=True, cache=True, fastmath={"contract", "reassoc"})
_serial = njit(cache=True, fastmath={"contract"})


@_reassociating
def fill(x: Any, value: float) -> None:
    for i in prange(len(x)):
        x[i] = value


@_reassociating
def copy(x: Any, one: float, out: Any) -> None:
    """The compiler cannot know `one`, so it keeps STREAM's loop and does not call memcpy."""
    for i in prange(len(out)):
        out[i] = one * x[i]


@_reassociating
def add_scaled(x: Any, factor: float, y: Any, out: Any) -> None:
    for i in prange(len(out)):
        out[i] = x[i] + factor * y[i]


@_reassociating
def dot(x: Any, y: Any) -> float:
    total = 0.0
    for i in prange(len(x)):
        total += x[i] * y[i]
    return total


@_reassociating
def prolong(correction: Any, at: Any, x: Any) -> None:
    for i in prange(len(at)):
        x[at[i]] += correction[i]


@_serial
def _sweep_row(above: Any, row: Any, below: Any, out: Any, side: int, weights: Any) -> None:
    centre, cardinal, diagonal = weights[0], weights[1], weights[2]
    for column in range(side):
        west, j, east = np.uint64(column), np.uint64(column + 1), np.uint64(column + 2)
        out[j] = (
            centre * row[j]
            + cardinal * ((above[j] + below[j]) + (row[west] + row[east]))
            + diagonal * ((above[west] + below[west]) + (above[east] + below[east]))
        )


@_reassociating
def sweep(old: Any, new: Any, side: int, weights: Any) -> None:
    for i in prange(side):
        _sweep_row(old[i], old[i + 1], old[i + 2], new[i + 1], side, weights)


@_reassociating
def count_wrong_and_clear(x: Any, factor: float, y: Any, out: Any) -> int:
    """Where `out` is not x + factor · y. Once cleared, it cannot pass for the next answer."""
    wrong = 0
    for i in prange(len(out)):
        wrong += out[i] != x[i] + factor * y[i]
        out[i] = 0
    return wrong
