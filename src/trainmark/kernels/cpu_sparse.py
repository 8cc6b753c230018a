"""Numba's sparse kernels. A thread takes whole blocks, and their rows in order."""

from typing import Any

import numpy as np
from numba import njit, prange

_parallel = njit(parallel=True, cache=True, fastmath={"contract"})
_inner = njit(cache=True, fastmath={"contract"}, error_model="numpy")
_inlined = njit(cache=True, fastmath={"contract"}, forceinline=True)
_index = np.uint64  # unsigned indices spare the test for a negative one


@_inlined
def _less(total: float, columns: Any, values: Any, x: Any, at: Any, count: Any, step: int) -> float:
    """`total` less a row's products. The last, which waits for the row before, is added last."""
    other = 0.0
    while count > 4:
        a, b, c, d = _index(at), _index(at + step), _index(at + 2 * step), _index(at + 3 * step)
        total -= values[a] * x[columns[a]]
        other -= values[b] * x[columns[b]]
        total -= values[c] * x[columns[c]]
        other -= values[d] * x[columns[d]]
        at, count = at + 4 * step, count - 4
    total += other
    while count > 0:
        total -= values[_index(at)] * x[columns[_index(at)]]
        at, count = at + step, count - 1
    return total


@_inner
def _forward(
    block: Any, blocks: Any, diagonal: Any, lower: Any, upper: Any, vectors: Any, from_zero: bool
) -> None:
    (r, x, kept), below, above = vectors, lower[0][block], upper[0][block]
    _, lower_lengths, lower_columns, lower_values = lower
    _, upper_lengths, upper_columns, upper_values = upper
    for row in range(blocks[block], blocks[block + 1]):
        i, later = _index(row), 0.0
        if not from_zero:
            count = np.int64(upper_lengths[i])
            later = _less(0.0, upper_columns, upper_values, x, above, count, 1)
            above += count
        count = np.int64(lower_lengths[i])
        kept[i] = total = _less(r[i], lower_columns, lower_values, x, below, count, 1)
        below += count
        x[i] = (total + later) * (1 / diagonal[i])  # the division need not wait for the sum


@_inner
def _backward(block: Any, blocks: Any, diagonal: Any, upper: Any, x: Any, kept: Any) -> None:
    offsets, lengths, columns, values = upper
    at = offsets[block + 1] - 1
    for row in range(blocks[block + 1] - 1, blocks[block] - 1, -1):
        i = _index(row)
        count = np.int64(lengths[i])
        x[i] = _less(kept[i], columns, values, x, at, count, -1) * (1 / diagonal[i])
        at -= count


@_parallel
def smooth(
    colours: Any, blocks: Any, diagonal: Any, lower: Any, upper: Any, vectors: Any, from_zero: bool
) -> None:
    for colour in range(len(colours) - 1):
        for block in prange(colours[colour], colours[colour + 1]):
            _forward(np.int64(block), blocks, diagonal, lower, upper, vectors, from_zero)
    for colour in range(len(colours) - 2, -1, -1):
        for block in prange(colours[colour], colours[colour + 1]):
            _backward(np.int64(block), blocks, diagonal, upper, vectors[1], vectors[2])


@_inner
def _multiply(
    block: Any, blocks: Any, diagonal: Any, lower: Any, upper: Any, x: Any, out: Any
) -> None:
    below, above = lower[0][block], upper[0][block]
    _, lower_lengths, lower_columns, lower_values = lower
    _, upper_lengths, upper_columns, upper_values = upper
    for row in range(blocks[block], blocks[block + 1]):
        i = _index(row)
        before, after = np.int64(lower_lengths[i]), np.int64(upper_lengths[i])
        out[i] = (
            diagonal[i] * x[i]
            - _less(0.0, lower_columns, lower_values, x, below, before, 1)
            - _less(0.0, upper_columns, upper_values, x, above, after, 1)
        )
        below, above = below + before, above + after


@_parallel
def multiply(
    colours: Any, blocks: Any, diagonal: Any, lower: Any, upper: Any, x: Any, out: Any
) -> None:
    # By colour, so that each thread reads the blocks that lie in its own memory.
    for colour in range(len(colours) - 1):
        for block in prange(colours[colour], colours[colour + 1]):
            _multiply(np.int64(block), blocks, diagonal, lower, upper, x, out)


@_parallel
def restrict(blocks: Any, diagonal: Any, rows: Any, at: Any, r: Any, x: Any, out: Any) -> None:
    offsets, lengths, columns, values = rows
    for block in prange(len(blocks) - 1):
        first = offsets[block]
        for row in range(blocks[block], blocks[block + 1]):
            i, count = at[row], np.int64(lengths[row])
            out[row] = _less(r[i] - diagonal[i] * x[i], columns, values, x, first, count, 1)
            first += count
