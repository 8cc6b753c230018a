"""The CPU as a device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.kernels import cpu_dense, cpu_sparse
from trainmark.kernels.interface import CARDINAL, CENTRE, DIAGONAL, Array, Entries, Matrix

_CACHE_LINE = 64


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
        cpu_dense.sweep(old, new, side, np.array([CENTRE, CARDINAL, DIAGONAL], old.dtype))

    def clear(self, x: Array) -> None:
        cpu_dense.fill(x, 0.0)

    def dot(self, x: Array, y: Array) -> float:
        return float(cpu_dense.dot(x, y))

    def add_scaled(self, x: Array, factor: float, y: Array, out: Array) -> None:
        cpu_dense.add_scaled(x, factor, y, out)

    def multiply(self, a: Matrix, x: Array, out: Array) -> None:
        cpu_sparse.multiply(*_plain(a), x, out)

    def smooth(self, a: Matrix, r: Array, x: Array, kept: Array, from_zero: bool) -> None:
        cpu_sparse.smooth(*_plain(a), (r, x, kept), from_zero)

    def restrict(
        self, a: Matrix, coarse: Matrix, rows: Entries, at: Array, r: Array, x: Array, out: Array
    ) -> None:
        cpu_sparse.restrict(coarse.blocks, a.diagonal, tuple(rows), at, r, x, out)

    def prolong(self, correction: Array, at: Array, x: Array) -> None:
        cpu_dense.prolong(correction, at, x)


def _plain(a: Matrix) -> tuple[Any, Any, Any, Any, Any]:
    """Numba finds the types of plain tuples much sooner than those of named ones."""
    return a.colours, a.blocks, a.diagonal, tuple(a.lower), tuple(a.upper)
