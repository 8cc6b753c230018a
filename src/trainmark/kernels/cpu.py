"""The CPU's kernels, in Numba. In the sparse ones, a thread takes whole blocks of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from trainmark.kernels.interface import CARDINAL, CENTRE, DIAGONAL, Array, Entries, Matrix

_reassociating = njit(parallel=True, cache=True, fastmath={"contract", "reassoc"})
_serial = njit(cache=True, fastmath={"contract"})

_parallel = njit(parallel=True, cache=True, fastmath={"contract"})
_inner = njit(cache=True, fastmath={"contract"}, error_model="numpy")
_inlined = njit(cache=True, fastmath={"contract"}, forceinline=True)
_index = np.uint64  # unsigned indices spare the test for a negative one

_CACHE_LINE = 64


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


class CpuKernels:
    lanes = 1

    def zeros(self, count: int, dtype: str = "float64") -> Array:
        size = count * np.dtype(dtype).itemsize
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        array = memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype)
        self.clear(array)  # a page lies nearest to the thread that first writes it
        return array

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def wait(self) -> None:
        pass

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def sweep(self, old: Array, new: Array, side: int) -> None:
        sweep(old, new, side, np.array([CENTRE, CARDINAL, DIAGONAL], old.dtype))

    def clear(self, x: Array) -> None:
        fill(x, 0.0)

    def dot(self, x: Array, y: Array) -> float:
        return float(dot(x, y))

    def add_scaled(self, x: Array, factor: float, y: Array, out: Array) -> None:
        add_scaled(x, factor, y, out)

    def multiply(self, a: Matrix, x: Array, out: Array) -> None:
        multiply(*_plain(a), x, out)

    def smooth(self, a: Matrix, r: Array, x: Array, kept: Array, from_zero: bool) -> None:
        smooth(*_plain(a), (r, x, kept), from_zero)

    def restrict(
        self, a: Matrix, coarse: Matrix, rows: Entries, at: Array, r: Array, x: Array, out: Array
    ) -> None:
        restrict(coarse.blocks, a.diagonal, tuple(rows), at, r, x, out)

    def prolong(self, correction: Array, at: Array, x: Array) -> None:
        prolong(correction, at, x)


def _plain(a: Matrix) -> tuple[Any, Any, Any, Any, Any]:
    """Numba finds the types of plain tuples much sooner than those of named ones."""
    return a.colours, a.blocks, a.diagonal, tuple(a.lower), tuple(a.upper)
