"""SHOC's Stencil2D, on any device and any number of ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.hardware.bench import open_bench
from trainmark.benchmarks.hardware.figures import Figures, Task
from trainmark.benchmarks.hardware.halo import Box, Halo
from trainmark.benchmarks.hardware.stencil_answer import Answer
from trainmark.benchmarks.resolve import Resolution
from trainmark.core.events import Reporter
from trainmark.kernels.interface import Kernels
from trainmark.spec.hardware import Stencil2DSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

PASSES = 5
FLOPS_PER_CELL = 11
TYPES = {"fp64": "float64", "fp32": "float32"}
_ROW_ALIGNMENT = 32  # cells


class Grid:
    """A rank's cells, inside a border that holds its neighbours' cells or else zeros."""

    def __init__(self, box: Box, kernels: Kernels, dtype: str, sweeps: int) -> None:
        self._kernels, self._sweeps, self._side = kernels, sweeps, box.shape[0]
        rows = self._side + 2
        pitch = -(-rows // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self._start, *self._turns = (
            kernels.zeros(rows * pitch, dtype).reshape(rows, pitch) for _ in range(3)
        )
        # By their places in the whole grid, so that several ranks give the grid of one.
        i, j = (kernels.upload(np.arange(at, at + self._side).astype(dtype)) for at in box.origin)
        own = self._start[1 : rows - 1, 1 : rows - 1]
        own += i[:, None]
        own *= j

        def indices(region: tuple[slice, ...]) -> NDArray[Any]:
            down, across = (np.arange(rows)[part] for part in region)
            return np.add.outer(down * pitch, across)

        shared = [(indices(edge), indices(shell)) for _, edge, shell in box.neighbours()]
        self._halo = Halo(box, kernels, shared)

    def run_pass(self) -> None:
        old = self._start
        for sweep in range(self._sweeps):
            new = self._turns[sweep % 2]
            self._halo.exchange(old.reshape(-1))
            self._kernels.sweep(old, new, self._side)
            old = new

    def take_cells(self) -> NDArray[Any]:
        """Those that the last pass left. They are cleared, so that the next must make its own."""
        own = self._turns[(self._sweeps - 1) % 2][1 : self._side + 1, 1 : self._side + 1]
        cells = np.array(self._kernels.download(own))
        own[...] = 0
        return cells


def run(
    spec: Stencil2DSpec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> None:
    precisions, side = spec.precisions, plan.size or spec.sides[0]
    with Resolution(spec, plan, report) as resolved:
        bench = open_bench(spec, plan, resolved, report, communicator)
        largest = (max(spec.sides) + _ROW_ALIGNMENT) ** 2 * _cell_bytes(precisions[0])
        bench.require_memory(on_host=(2 if bench.gpu else 4) * largest, on_gpu=4 * largest)
        options = bench.iteration_options(spec, PASSES, resolved)
        resolved.add(size=[side], precision=precisions[0])
        resolved.require_agreement(bench.gpu, communicator, {"the list of precisions": precisions})
    kernels, box = bench.kernels(), Box((side, side), communicator)
    answer, figures = Answer(box, spec.sweeps), Figures("GFLOP", options, report, communicator)

    def task(precision: str) -> Task:
        grid = Grid(box, kernels, TYPES[precision], spec.sweeps)
        step = kernels.replayable(grid.run_pass) if communicator.size == 1 else grid.run_pass
        work = FLOPS_PER_CELL * side**2 * spec.sweeps * communicator.size / 1e9
        return Task(step, kernels.wait, lambda: answer.fault(grid.take_cells()), work)

    for precision in precisions:
        figure = figures.add(f"throughput_{precision}", task(precision))
        traffic = figure.rate / FLOPS_PER_CELL * 2 * _cell_bytes(precision)  # a read and a write
        bench.report_traffic(traffic, f"_{precision}")
        if precision == precisions[0]:
            bench.report_traffic(traffic)
    if 2 * side**2 * _cell_bytes(precisions[-1]) < bench.past_caches() // 2:
        report.note("The grid may fit in the caches, and so move faster than memory could.")


def _cell_bytes(precision: str) -> int:
    return np.dtype(TYPES[precision]).itemsize
