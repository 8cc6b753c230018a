"""SHOC's Stencil2D, on any device and any number of ranks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.hardware.bench import open_bench
from trainmark.benchmarks.hardware.figures import Figures, Task
from trainmark.benchmarks.hardware.halo import Box, Halo
from trainmark.benchmarks.resolve import Resolution
from trainmark.core.reporter import Reporter
from trainmark.kernels.interface import CARDINAL, CENTRE, DIAGONAL, Kernels
from trainmark.spec.hardware import STENCIL_GROWTH, Stencil2DSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

PROBES = 33  # rows, and columns; the first and the last touch other ranks' cells
_WAVES_AT_ONCE = 256

PASSES = 5
FLOPS_PER_CELL = 11
TYPES = {"fp64": "float64", "fp32": "float32"}
_ROW_ALIGNMENT = 32  # cells


class _Axis(NamedTuple):
    cosines: NDArray[Any]  # of each wave: a cell's two neighbours add up to twice this
    readings: NDArray[Any]  # what each wave of the start adds to each probe, and to their mean


class ExactSolution:
    """The exact values of a lattice of one rank's cells, and of their mean.

    They are found without sweeping, since a sweep only scales each sine wave.
    """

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

    def check(self, cells: NDArray[Any]) -> str | None:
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
    solution, figures = (
        ExactSolution(box, spec.sweeps),
        Figures("GFLOP", options, report, communicator),
    )

    def task(precision: str) -> Task:
        grid = Grid(box, kernels, TYPES[precision], spec.sweeps)
        step = kernels.replayable(grid.run_pass) if communicator.size == 1 else grid.run_pass
        work = FLOPS_PER_CELL * side**2 * spec.sweeps * communicator.size / 1e9
        return Task(step, kernels.wait, lambda: solution.check(grid.take_cells()), work)

    for precision in precisions:
        figure = figures.add(f"throughput_{precision}", task(precision))
        traffic = figure.rate / FLOPS_PER_CELL * 2 * _cell_bytes(precision)  # a read and a write
        bench.report_traffic(traffic, f"_{precision}")
        if precision == precisions[0]:
            bench.report_traffic(traffic)
    if 2 * side**2 * _cell_bytes(precisions[-1]) < bench.past_caches() // 2:
        report.note("The grid may fit in cache, so its bandwidth may exceed the memory's.")


def _cell_bytes(precision: str) -> int:
    return np.dtype(TYPES[precision]).itemsize
