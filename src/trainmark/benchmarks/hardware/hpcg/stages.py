"""The stages of an HPCG run, in the order that the rules give."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from trainmark.benchmarks.hardware.bench import Bench
from trainmark.benchmarks.hardware.figures import Figures, Task, fixed_loop_options
from trainmark.benchmarks.hardware.hpcg import orderings
from trainmark.benchmarks.hardware.hpcg.problem import Problem, generate_levels
from trainmark.benchmarks.hardware.hpcg.rating import REFERENCE_ITERATIONS, flops_per_set, rating
from trainmark.benchmarks.hardware.hpcg.solver import (
    SLACK,
    Solver,
    check_sets,
    check_spectrum,
    check_symmetry,
)
from trainmark.core import pauses
from trainmark.kernels.cpu import CpuKernels
from trainmark.kernels.interface import Kernels
from trainmark.spec.hardware import HpcgSpec
from trainmark.timing.communicator import SINGLE_PROCESS

T = TypeVar("T")

MOST_ITERATIONS = 500


def rate_machine(spec: HpcgSpec, size: tuple[int, ...], kernels: Kernels, bench: Bench) -> float:
    """Report the rating, and return the timed seconds."""
    report, communicator = bench.report, bench.communicator
    order = (
        partial(orderings.by_points, lanes=kernels.lanes)
        if kernels.lanes > 1
        else partial(orderings.by_blocks, threads=bench.threads)
    )

    def timed(text: str, work: Callable[[], T]) -> tuple[T, float]:
        report.progress(text)
        communicator.exchange(None)
        start, made = pauses.clock(), work()
        kernels.wait()
        return made, max(communicator.exchange(pauses.clock() - start))

    # The rating pays for the set-up, but not for compiling it.
    Solver(generate_levels((16, 16, 16), SINGLE_PROCESS), kernels, order).solve(1)
    problems, setup = timed("Generating the problem", partial(generate_levels, size, communicator))
    target = _reference_residual(problems, bench)
    solver, optimisation = timed("Reordering", partial(Solver, problems, kernels, order))
    problems.clear()

    report.progress("Validating")
    check_spectrum(solver)
    check_symmetry(solver)
    trial, seconds = timed("Counting iterations", partial(solver.solve, MOST_ITERATIONS, target))
    if not trial[-1] <= target * SLACK:
        raise FloatingPointError(
            f"CG reached {trial[-1]:.3g} in {len(trial)} iterations, but the reference's "
            f"{REFERENCE_ITERATIONS} reached {target:.3g}."
        )
    iterations, sets = max(REFERENCE_ITERATIONS, len(trial)), int(spec.runtime / seconds) + 1

    whole, ends = solver.box.whole, list[float]()
    flops = flops_per_set(whole, iterations) / 1e9
    # The work of a set is what it earns, so that repeats are pooled by their ratings' weights.
    earned = flops * REFERENCE_ITERATIONS / iterations
    task = Task(
        step=lambda: ends.append(solver.solve(iterations)[-1]),
        wait=kernels.wait,
        check=lambda: check_sets(solver, ends),
        work_per_step=earned,
    )
    figures = Figures("GFLOP", fixed_loop_options(spec, sets), report, communicator)
    figure = figures.measure("HPCG", task)

    def rated(rate: float) -> float:
        return rating(whole, iterations, earned / rate, setup + optimisation)

    seconds = earned / figure.rate
    interval = figure.interval and list(map(rated, figure.interval))
    figures.report("throughput", rated(figure.rate), interval)
    report.metric("raw_throughput", flops / seconds, "GFLOP/s", "higher")
    report.metric("iterations", iterations, "iterations", "lower")
    report.metric("scaled_residual", ends[-1], "fraction")
    report.metric("setup_time", setup, "s", "lower")
    report.metric("optimization_time", optimisation, "s", "lower")
    bench.report_traffic(
        communicator.sum(solver.bytes_per_iteration()) * iterations / seconds / 1e9
    )
    return sets * seconds


def _reference_residual(problems: list[Problem], bench: Bench) -> float:
    """In natural order, which only a CPU can follow."""
    progress = partial(bench.report.progress, "The reference solve", total=REFERENCE_ITERATIONS)
    solver = Solver(problems, CpuKernels(), orderings.natural)
    return solver.solve(REFERENCE_ITERATIONS, progress=progress)[-1]
