"""HPCG's conjugate gradients and multigrid cycle, on any device and any number of ranks."""

import math
from collections.abc import Callable
from functools import partial

from trainmark.benchmarks.hardware.hpcg.levels import Level, build_levels
from trainmark.benchmarks.hardware.hpcg.orderings import Indices, Ordering
from trainmark.benchmarks.hardware.hpcg.problem import Problem
from trainmark.kernels.assembly import BOTH, LOWER, UPPER
from trainmark.kernels.interface import Array, Kernels

SLACK = 1 + 1e-6  # by which the rules let a residual miss its tolerance

_ENTRY_BYTES, _VALUE_BYTES = 12, 8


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
