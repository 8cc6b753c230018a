"""A GPU as a device: PyTorch's arrays and vector sums, and Triton's programs."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainmark.kernels import gpu_programs
from trainmark.kernels.interface import Array, Entries, Matrix

LANES = 128  # a row for each thread of Triton's four warps
STRIP_HEIGHT, STRIP_WIDTH = 8, 512


class GpuKernels:
    lanes = LANES

    def __init__(self, device: str = "cuda") -> None:
        """Triton's interpreter works on the device `cpu`."""
        self._device = torch.device(device)

    def zeros(self, count: int, dtype: str = "float64") -> Array:
        return torch.zeros(count, dtype=getattr(torch, dtype), device=self._device)

    def upload(self, array: NDArray[Any]) -> Array:
        signed = array.view(np.int32) if array.dtype == np.uint32 else array  # or it cannot index
        return torch.from_numpy(signed).to(self._device)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.cpu().numpy())

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._device.type != "cuda":
            return work
        work()  # nothing may be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def sweep(self, old: Array, new: Array, side: int) -> None:
        strips = side // STRIP_WIDTH + 1, -(-side // STRIP_HEIGHT)
        gpu_programs.sweep[strips](old, new, side, old.stride(0), STRIP_HEIGHT, STRIP_WIDTH)

    def clear(self, x: Array) -> None:
        x.zero_()

    def dot(self, x: Array, y: Array) -> float:
        return float(torch.dot(x, y))

    def add_scaled(self, x: Array, factor: float, y: Array, out: Array) -> None:
        torch.add(x, y, alpha=factor, out=out)

    def multiply(self, a: Matrix, x: Array, out: Array) -> None:
        program = gpu_programs.multiply[(len(a.blocks) - 1,)]
        program(a.blocks, a.diagonal, *a.lower, *a.upper, x, out, LANES)

    def smooth(self, a: Matrix, r: Array, x: Array, kept: Array, from_zero: bool) -> None:
        colours = list(pairwise(a.colours.tolist()))
        for first, end in colours:
            program = gpu_programs.forward[(end - first,)]
            program(first, a.blocks, a.diagonal, *a.lower, *a.upper, r, x, kept, from_zero, LANES)
        for first, end in reversed(colours):
            program = gpu_programs.backward[(end - first,)]
            program(first, a.blocks, a.diagonal, *a.upper, x, kept, LANES)

    def restrict(
        self, a: Matrix, coarse: Matrix, rows: Entries, at: Array, r: Array, x: Array, out: Array
    ) -> None:
        program = gpu_programs.restrict[(len(coarse.blocks) - 1,)]
        program(coarse.blocks, a.diagonal, *rows, at, r, x, out, LANES)

    def prolong(self, correction: Array, at: Array, x: Array) -> None:
        x.index_add_(0, at, correction)
