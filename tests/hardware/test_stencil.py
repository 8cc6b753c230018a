import random

import numpy as np
import pytest

from trainmark.benchmarks.hardware.halo import Box
from trainmark.benchmarks.hardware.stencil import ExactSolution, Grid
from trainmark.kernels.cpu import CpuKernels
from trainmark.timing.communicator import SINGLE_PROCESS


def swept(side, sweeps, dtype="float64", communicator=SINGLE_PROCESS):
    grid = Grid(Box((side, side), communicator), CpuKernels(), dtype, sweeps)
    grid.run_pass()
    return grid.take_cells()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_four_by_four_vector(dtype):
    wanted = [
        [0.05, 0.25, 0.5, 0.55],
        [0.25, 1.05, 2.1, 2.15],
        [0.5, 2.1, 4.2, 4.3],
        [0.55, 2.15, 4.3, 4.25],
    ]
    np.testing.assert_allclose(swept(4, 1, dtype), wanted, rtol=1e-6)
    assert swept(4, 2, dtype).sum() == pytest.approx(24.6825)


@pytest.mark.parametrize("sweeps", [3, 40])
def test_several_ranks_give_the_grid_of_one(on_ranks, sweeps):
    def work(communicator):
        cells = swept(10, sweeps, communicator=communicator)
        return cells, ExactSolution(Box((10, 10), communicator), sweeps).check(cells)

    cells, faults = zip(*on_ranks(9, work), strict=True)
    whole = np.block([list(cells[row : row + 3]) for row in (0, 3, 6)])
    np.testing.assert_allclose(whole, swept(30, sweeps), rtol=1e-14)
    assert not any(faults)


def test_the_check_passes_the_right_grid_and_no_other():
    rng = random.Random(0)
    cases = [(rng.randint(8, 150), rng.choice([1, 2, 7, 100, 1000])) for _ in range(12)]
    for side, sweeps in [*cases, (200, 1500)]:
        solution = ExactSolution(Box((side, side), SINGLE_PROCESS), sweeps)
        for dtype in ("float32", "float64"):
            cells = swept(side, sweeps, dtype)
            assert solution.check(cells) is None
            assert solution.check(cells * 1.01)
            assert solution.check(np.roll(cells, 1, axis=1))
            cells[side // 2 + 1, 5] = np.nan
            assert solution.check(cells)
        assert solution.check(swept(side, sweeps, "float32").astype("float64"))


@pytest.mark.parametrize(("side", "sweeps"), [(2, 1), (2, 1000), (4, 1000)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tiny_grid_may_fade_to_nothing(side, sweeps, dtype):
    assert (
        ExactSolution(Box((side, side), SINGLE_PROCESS), sweeps).check(swept(side, sweeps, dtype))
        is None
    )
