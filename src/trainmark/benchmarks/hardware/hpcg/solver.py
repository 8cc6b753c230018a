"""HPCG's conjugate gradients and multigrid cycle, on any device and any number of ranks."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trainmark.benchmarks.hardware.halo import Halo
from trainmark.benchmarks.hardware.hpcg.orderings import Indices, Ordering, starts_of
from trainmark.benchmarks.hardware.hpcg.problem import DIAGONAL, Problem
from trainmark.kernels import assembly
from trainmark.kernels.assembly import BOTH, LOWER, UPPER
from trainmark.kernels.interface import Array, Entries, Kernels, Matrix

SLACK = 1 + 1e-6  # by which the rules let a residual miss its tolerance

_ENTRY_BYTES, _VALUE_BYTES = 12, 8


@dataclass(frozen=True)
class Level:
    ordering: Ordering
    matrix: Matrix
    halo: Halo
    r: Array
    x: Array  # with room for other ranks' values
    kept: Array
    # The next level's points among this one's, and their rows; None on the coarsest.
    coarse_points: Array
    coarse_rows: Any
    entries: dict[int, int]  # how many are stored, by side


def build_levels(
    problems: list[Problem], kernels: Kernels, order: Callable[[Indices], Ordering]
) -> list[Level]:
    orderings = [order(problem.columns) for problem in problems]
    coarser: list[Ordering | None] = [*orderings[1:], None]
    return [_level(kernels, *each) for each in zip(problems, orderings, coarser, strict=True)]


def _level(kernels: Kernels, problem: Problem, own: Ordering, coarse: Ordering | None) -> Level:
    count, entries = len(own.rows), {}
    position = np.arange(problem.width, dtype=np.uint32)
    position[own.rows] = position[:count].copy()

    def stored(rows: Indices, layout: Ordering, side: int) -> Entries:
        found = _store(problem, rows, position, side, layout, kernels.lanes)
        entries[side] = int(found.lengths.sum())
        return Entries(*map(kernels.upload, found))

    diagonal = kernels.zeros(count)
    diagonal += DIAGONAL
    sides = (stored(own.rows, own, side) for side in (assembly.LOWER, assembly.UPPER))
    matrix = Matrix(own.colours, kernels.upload(own.blocks), diagonal, *sides)
    coarse_points = coarse_rows = None
    if coarse:
        points = problem.coarse_points[coarse.rows].astype(np.int64)
        coarse_points = kernels.upload(position[points])
        coarse_rows = stored(points, coarse, assembly.BOTH)
    box, places = problem.box, problem.places
    shared = [(position[places[edge]], places[shell]) for _, edge, shell in box.neighbours()]
    r, x, kept = map(kernels.zeros, (count, problem.width, count))
    halo = Halo(box, kernels, shared)
    return Level(own, matrix, halo, r, x, kept, coarse_points, coarse_rows, entries)


def _store(
    problem: Problem, rows: Indices, position: Indices, side: int, layout: Ordering, lanes: int
) -> Entries:
    lengths, firsts = np.empty(len(rows), np.uint8), layout.blocks[:-1]
    assembly.count(problem.columns, rows, position, side, lengths)
    over_block = np.add if lanes == 1 else np.maximum
    offsets = starts_of(lanes * over_block.reduceat(lengths, firsts, dtype=np.int64))
    columns, values = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1])
    generated, out = (problem.columns, problem.values), (offsets, columns, values)
    assembly.store(generated, rows, position, side, (layout.colours, layout.blocks), lanes, out)
    return Entries(offsets, lengths, columns, values)


class Solver:
    def __init__(
        self, problems: list[Problem], kernels: Kernels, order: Callable[[Indices], Ordering]
    ) -> None:
        self.kernels, self.box = kernels, problems[0].box
        self.levels = build_levels(problems, kernels, order)
        self.finest = finest = self.levels[0]
        self.rows = len(finest.r)
        self.b = kernels.upload(problems[0].b[finest.ordering.rows])
        self._x, self._p = kernels.zeros(len(finest.x)), kernels.zeros(len(finest.x))
        self._product = kernels.zeros(self.rows)
        self.first_norm = math.nan
        # From `finest.r` to `finest.x`.
        self.precondition: Callable[[], None] = partial(_cycle, kernels, self.levels)
        if self.box.communicator.size == 1:
            self.precondition = kernels.replayable(self.precondition)

    def dot(self, x: Array, y: Array) -> float:
        return self.box.communicator.sum(self.kernels.dot(x[: self.rows], y[: self.rows]))

    def multiply(self, x: Array) -> Array:
        """The result is valid until the next call."""
        self.finest.halo.exchange(x)
        self.kernels.multiply(self.finest.matrix, x, self._product)
        return self._product

    def solve(
        self,
        iterations: int,
        tolerance: float = 0.0,
        preconditioned: bool = True,
        progress: Callable[[int], None] = lambda done: None,
    ) -> list[float]:
        """From x = 0. Returns the scaled residual after each iteration."""
        add, r, x, p = self.kernels.add_scaled, self.finest.r, self._x, self._p[: self.rows]
        z = self.finest.x[: self.rows] if preconditioned else r
        self.kernels.clear(x)
        self.first_norm = self.residual_norm()
        x, rho = x[: self.rows], math.nan
        residuals: list[float] = []
        while len(residuals) < iterations and (not residuals or residuals[-1] > tolerance * SLACK):
            if preconditioned:
                self.precondition()
            earlier_rho, rho = rho, self.dot(r, z)
            if residuals:
                add(z, rho / earlier_rho, p, p)
            else:
                add(z, 0.0, z, p)
            product = self.multiply(self._p)
            alpha = rho / self.dot(p, product)
            add(x, alpha, p, x)
            add(r, -alpha, product, r)
            residuals.append(math.sqrt(self.dot(r, r)) / self.first_norm)
            progress(len(residuals))
        return residuals

    def residual_norm(self) -> float:
        """Set r = b − Ax afresh."""
        r = self.finest.r
        self.kernels.add_scaled(self.b, -1.0, self.multiply(self._x), r)
        return math.sqrt(self.dot(r, r))

    def bytes_per_iteration(self) -> int:
        """The least that this rank's kernels move: each array once for each kernel that uses it."""
        entries = self.finest.entries[LOWER] + self.finest.entries[UPPER]
        values = (3 + 5 + 9) * self.rows  # the product, three dots and three sums
        for level in self.levels:
            lower, upper, rows = level.entries[LOWER], level.entries[UPPER], len(level.r)
            entries, values = entries + lower + upper, values + 7 * rows
            if level is not self.levels[-1]:
                entries += lower + 2 * upper + level.entries[BOTH]
                values += 10 * rows
        return _ENTRY_BYTES * entries + _VALUE_BYTES * values


def _cycle(kernels: Kernels, levels: list[Level]) -> None:
    level, *coarser = levels
    a, r, x = level.matrix, level.r, level.x
    if len(x) > len(r):
        kernels.clear(x[len(r) :])  # other ranks start from zero too
    kernels.smooth(a, r, x, level.kept, True)
    if not coarser:
        return
    coarse, points = coarser[0], level.coarse_points
    level.halo.exchange(x)
    kernels.restrict(a, coarse.matrix, level.coarse_rows, points, r, x, coarse.r)
    _cycle(kernels, coarser)
    kernels.prolong(coarse.x[: len(points)], points, x)
    level.halo.exchange(x)
    kernels.smooth(a, r, x, level.kept, False)


def check_spectrum(solver: Solver) -> None:
    """With ten distinct, huge values on the diagonal, CG needs about ten iterations."""
    box, diagonal, b = solver.box, solver.finest.matrix.diagonal, solver.b
    own = np.unravel_index(solver.finest.ordering.rows, box.shape)
    rows = np.ravel_multi_index(tuple(map(np.add, own, box.origin)), box.whole)
    scale = solver.kernels.upload(np.where(rows < 9, rows + 2, 1) * 1e6)
    originals = diagonal * 1, b * 1
    diagonal *= scale
    b *= scale
    for preconditioned, allowed in [(False, 12), (True, 2)] * 2:
        residuals = solver.solve(50, 1e-12, preconditioned)
        if len(residuals) > allowed or not np.isfinite(residuals[-1]):
            raise FloatingPointError(
                f"HPCG's spectral test took {len(residuals)} iterations to reach "
                f"{residuals[-1]:.3g}, and {allowed} are allowed."
            )
    diagonal[:], b[:] = originals


def check_symmetry(solver: Solver) -> None:
    finest, random = solver.finest, np.random.default_rng(solver.box.communicator.rank)
    x, y = (solver.kernels.upload(random.uniform(1, 2, len(finest.x))) for _ in range(2))
    bound = 4 * DIAGONAL * solver.dot(x, x) * solver.dot(y, y) * sys.float_info.epsilon

    def precondition(vector: Array) -> Array:
        finest.r[:] = vector[: solver.rows]
        solver.precondition()
        return finest.x

    for name, apply in (("matrix", solver.multiply), ("preconditioner", precondition)):
        departure = abs(solver.dot(x, apply(y)) - solver.dot(y, apply(x))) / bound
        if not departure <= 1:
            raise FloatingPointError(
                f"HPCG's symmetry test failed: the {name} departs by {departure:.3g}, over 1."
            )


def check_sets(solver: Solver, residuals: list[float]) -> str | None:
    """Given the last residual of each set so far."""
    # CG only updates its residual. The rules do not ask whether x really has it, but we do.
    real = solver.residual_norm() / solver.first_norm
    if not real <= 1.01 * residuals[-1] + 1e-10:
        return f"The solution's residual is {real:.3g}, but CG says {residuals[-1]:.3g}."
    if not np.var(residuals) < 1e-6:
        return "The reproducibility test failed: the sets ended on different residuals."
    return None
