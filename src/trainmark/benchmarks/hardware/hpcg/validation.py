"""HPCG's validations. A FloatingPointError makes the run invalid."""

import sys

import numpy as np

from trainmark.benchmarks.hardware.hpcg.problem import DIAGONAL
from trainmark.benchmarks.hardware.hpcg.solver import Solver
from trainmark.kernels.interface import Array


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
