"""The peak rate of matrix products in each precision."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from trainmark.benchmarks import peaks
from trainmark.benchmarks.hardware.bench import bench_for
from trainmark.benchmarks.hardware.figures import Figures, Task
from trainmark.benchmarks.plans import MIN_TIME, plan_for, with_time_limits
from trainmark.benchmarks.ranks import agree_and_report
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.hardware import MatmulSpec
from trainmark.frameworks.runtime import Runtime, start_runtime
from trainmark.timing.team import SOLO, Team

SIDES = {"cpu": (128, 256, 512, 1024, 2048, 4096), "gpu": (2048, 4096, 8192)}
TRIAL_SECONDS = 0.1  # of each side; and no larger one is tried once a product takes this long
BYTES_PER_CELL = 32  # three matrices in fp64, and one more for the check


def run(spec: MatmulSpec, report: Reporter, team: Team = SOLO) -> None:
    runtime, spec = start_runtime(spec, report, team)
    from trainmark.benchmarks.hardware.products import product  # once PyTorch is known to be here

    bench = bench_for(spec, runtime.gpu, report, team)
    precisions, sides = _precisions(spec, runtime, report), spec.size or SIDES[spec.device]
    needed = BYTES_PER_CELL * (spec.largest_size or max(sides)) ** 2
    bench.require_memory(on_host=0 if bench.gpu else needed, on_gpu=needed)
    if not (spec.steps or spec.max_time or spec.min_time):  # there are several to get through
        spec = dataclasses.replace(spec, max_time=2 * MIN_TIME[spec.device])
    spec = dataclasses.replace(with_time_limits(spec), precision=precisions[0])
    agree_and_report(spec, bench.gpu, report, team, **{"the list of precisions": precisions})
    figures = Figures("GFLOP", plan_for(spec), report, team)
    device = "cuda" if bench.gpu else "cpu"
    for precision in precisions:
        task_for = partial(product, precision=precision, device=device, ranks=team.size)
        report.progress(f"Preparing {precision}")
        side = spec.size[0] if spec.size else _fastest_side(sides, task_for, team)
        figure = figures.add(f"throughput_{precision}", task_for(side))
        report.metric(f"size_{precision}", side, "rows")
        if side >= SIDES[spec.device][-1] or not spec.size:
            bench.peaks.remember(peaks.matmul(precision), figure.rank_rates)
        else:
            report.note("Matrices this small may fall short of the peak, so `mfu` will not use it.")


def _precisions(spec: MatmulSpec, runtime: Runtime, report: Reporter) -> list[Any]:
    if spec.precision:
        return ["fp64" if spec.precision == "fp64" else runtime.choose_precision(spec.precision)]
    usable = []
    for precision in runtime.precisions():
        try:
            usable.append(runtime.choose_precision(precision))
        except UsageError as error:
            if not usable:
                raise
            report.note(f"{precision} is left out: {error}")
    return usable


def _fastest_side(sides: tuple[int, ...], task_for: Callable[[int], Task], team: Team) -> int:
    rates = {}
    for side in sides:
        seconds = max(team.exchange(_seconds_of(task_for(side))))
        rates[side] = side**3 / seconds
        if seconds > TRIAL_SECONDS:
            break
    return max(rates, key=rates.__getitem__)


def _seconds_of(task: Task) -> float:
    """The least of a few steps, the first of which may be slow."""
    laps: list[float] = []
    while len(laps) < 2 or sum(laps[1:]) < TRIAL_SECONDS:
        start = pauses.clock()
        task.step()
        task.wait()
        laps.append(pauses.clock() - start)
    return min(laps)
