from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from trainmark.benchmarks.hardware.hpcg import orderings
from trainmark.benchmarks.hardware.hpcg.problem import generate_levels
from trainmark.benchmarks.hardware.hpcg.rating import flops_per_set, nonzeros, rating
from trainmark.benchmarks.hardware.hpcg.solver import (
    Solver,
    check_sets,
    check_spectrum,
    check_symmetry,
)
from trainmark.kernels.cpu import CpuKernels
from trainmark.timing.communicator import SINGLE_PROCESS

ORDERS = {
    "natural": orderings.natural,
    "2 threads": partial(orderings.by_blocks, threads=2),
    "24 threads": partial(orderings.by_blocks, threads=24),
    "points": partial(orderings.by_points, lanes=128),
}
# What the 3.1 reference program prints for 16³ a rank: the first norm, and five iterations.
REFERENCE = {
    1: (368.705845, [1.752885e-1, 8.359502e-2, 3.117108e-2, 2.844961e-3, 4.173474e-4]),
    2: (472.144, [0.186457, 0.0969335, 0.0517487, 0.0161264, 0.00754721]),
    4: (592.763, [0.194597, 0.105289, 0.0693999, 0.0347797, 0.0205085]),
    8: (722.003, [0.196671, 0.105818, 0.0687234, 0.0521382, 0.0418015]),
}


def solver_for(order="natural", communicator=SINGLE_PROCESS, size=(16, 16, 16)):
    return Solver(generate_levels(size, communicator), CpuKernels(), ORDERS[order])


@pytest.mark.parametrize("ranks", REFERENCE)
def test_the_residuals_are_the_reference_programs(on_ranks, ranks):
    def work(communicator):
        solver = solver_for(communicator=communicator)
        return solver.solve(10), solver.first_norm

    residuals, first_norm = on_ranks(ranks, work)[-1]
    assert first_norm == pytest.approx(REFERENCE[ranks][0], rel=2e-6)
    assert residuals[:5] == pytest.approx(REFERENCE[ranks][1], rel=5e-6)
    assert ranks > 1 or residuals[9] == pytest.approx(1.635312e-7, rel=1e-6)


def test_counts_and_ratings():
    stored = [
        (each.columns >= 0).sum() + len(each.b)
        for each in generate_levels((16,) * 3, SINGLE_PROCESS)
    ]
    assert stored == nonzeros([16] * 3) == [97336, 10648, 1000, 64]
    assert flops_per_set([16] * 3, 50) == 66_907_056
    assert flops_per_set([104] * 3, 50) == 20_669_350_456
    assert round(rating([128] * 3, 52, 14.43127 / 32, 1.519302 + 0.180692), 1) == 62.3
    assert round(rating([512] * 3, 54, 71.26716 / 6, 3.502772 + 1.491917), 1) == 202.6


@pytest.mark.parametrize("order", list(ORDERS)[1:])
def test_blocks_of_a_colour_never_touch(order):
    for problem in generate_levels((16, 40, 24), SINGLE_PROCESS):
        rows, blocks, colours = ORDERS[order](problem.columns)
        assert sorted(rows) == list(range(len(problem.b)))
        # On a GPU, not even the rows of one block may touch.
        task = np.arange(len(rows)) if order == "points" else np.digitize(range(len(rows)), blocks)
        position = np.argsort(rows)
        for first, end in pairwise(blocks[colours]):
            columns = problem.columns[rows[first:end]]
            near = position[columns]
            same_colour = (columns >= 0) & (near >= first) & (near < end)
            assert (task[near] == task[first:end, None])[same_colour].all()


@pytest.mark.parametrize("threads", [2, 6, 16, 48, 128])
def test_the_ordering_keeps_many_threads_busy(threads):
    colours = orderings.by_blocks(
        generate_levels((48,) * 3, SINGLE_PROCESS)[0].columns, threads
    ).colours
    assert colours[-1] / (threads * np.ceil(np.diff(colours) / threads).sum()) > 0.8


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_is_valid_and_symmetric_on_several_ranks(on_ranks, order):
    def work(communicator):
        solver = solver_for(order, communicator, (16, 24, 16))
        check_spectrum(solver)
        check_symmetry(solver)
        vectors, images = np.random.default_rng(communicator.rank).normal(size=(2, solver.rows)), []
        for vector in vectors:  # the official test is too loose to show much
            solver.finest.r[:] = vector
            solver.precondition()
            images.append(solver.finest.x.copy())
        assert solver.dot(vectors[0], images[1]) == pytest.approx(solver.dot(vectors[1], images[0]))
        last = solver.solve(30)[-1]
        return last, check_sets(solver, [last, last])

    last, check = on_ranks(2, work)[0]
    assert last < 1e-9
    assert check is None


def test_each_validation_can_fail():
    solver = solver_for()
    last = solver.solve(3)[-1]
    assert "reproducibility" in check_sets(solver, [0.5, last])
    assert "CG says" in check_sets(solver, [last / 2])
    solver.finest.matrix.upper.values[:100] *= 2
    with pytest.raises(FloatingPointError, match="symmetry"):
        check_symmetry(solver)
    solver.finest.matrix.upper.values[:] *= 1e5
    with pytest.raises(FloatingPointError, match="spectral"):
        check_spectrum(solver)
