"""The peak rate of matrix products in each precision."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from trainmark.benchmarks import peaks
from trainmark.benchmarks.hardware.bench import open_bench
from trainmark.benchmarks.hardware.figures import Figures, Task
from trainmark.benchmarks.resolve import MIN_TIME, Resolution, RunLength
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.frameworks.runtime import Runtime, start_runtime
from trainmark.spec.hardware import MatmulSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

SIDES = {"cpu": (128, 256, 512, 1024, 2048, 4096), "gpu": (2048, 4096, 8192)}
TRIAL_SECONDS = 0.1  # of each side; and no larger one is tried once a product takes this long
LONGEST_GEMM = 0.4  # seconds; longer ones would give too few blocks to show a steady rate
TRIAL_SIDE, CLEARLY_FASTER = 512, 1.1  # for the choice between two libraries
BYTES_PER_CELL = 32  # three matrices in fp64, and one more for the check


def run(
    spec: MatmulSpec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> None:
    with Resolution(spec, plan, report) as resolved:
        runtime = start_runtime(spec, plan, report, communicator)
        bench = open_bench(spec, plan, resolved, report, communicator, runtime)
        precisions, sides = _precisions(spec, runtime, report), SIDES[bench.device]
        needed = BYTES_PER_CELL * max(spec.size or sides) ** 2
        bench.require_memory(on_host=0 if bench.gpu else needed, on_gpu=needed)
        length = RunLength.of(spec)
        if not (spec.steps or spec.max_time or spec.min_time):  # there are several to get through
            length = dataclasses.replace(length, max_time=2 * MIN_TIME[bench.device])
        length = length.with_time_limits(bench.device)
        resolved.add(precision=precisions[0], **vars(length))
        resolved.require_agreement(bench.gpu, communicator, {"the list of precisions": precisions})
    from trainmark.benchmarks.hardware import gemm

    figures = Figures(
        "GFLOP", bench.loop_options(length), report, communicator, bench.disturbances()
    )
    device = "cuda" if bench.gpu else "cpu"
    found = {}
    for precision in precisions:
        task_for = partial(
            gemm.product, precision=precision, device=device, ranks=communicator.size
        )
        report.progress(f"Preparing {precision}")
        with_onednn = partial(task_for, onednn=True)
        # Every rank makes the trial or none does, even where hosts have different builds.
        can_choose = all(communicator.exchange(gemm.has_onednn_route(precision, device)))
        trial_side = min(plan.size or TRIAL_SIDE, TRIAL_SIDE)
        if can_choose and _is_clearly_faster(
            with_onednn(trial_side), task_for(trial_side), communicator
        ):
            task_for = with_onednn
            report.note(f"{precision} uses oneDNN, which is faster here than `torch.mm`.")
        side = plan.size or _fastest_side(sides, task_for, communicator)
        found[peaks.matmul(precision)] = figures.add(f"throughput_{precision}", task_for(side))
        report.metric(f"size_{precision}", side, "rows")
    if not plan.size or plan.size >= sides[-1]:
        bench.keep_peaks(found)
    else:
        report.note("Matrices this small may not reach peak FLOP/s, so `mfu` will not use this.")


def _precisions(spec: MatmulSpec, runtime: Runtime, report: Reporter) -> list[Any]:
    if spec.precision:
        return ["fp64" if spec.precision == "fp64" else runtime.choose_precision(spec.precision)]
    usable = []
    for precision in (each for each in runtime.precisions() if each != "fp8"):
        try:
            usable.append(runtime.choose_precision(precision))
        except UsageError as error:
            if not usable:
                raise
            report.note(f"Skipped {precision}: {error}")
    return usable


def _is_clearly_faster(task: Task, other: Task, communicator: Communicator) -> bool:
    own, others = (max(communicator.exchange(_seconds_of(each))) for each in (task, other))
    return bool(own * CLEARLY_FASTER < others)


def _fastest_side(
    sides: tuple[int, ...], task_for: Callable[[int], Task], communicator: Communicator
) -> int:
    rates: dict[int, float] = {}
    for side in sides:
        seconds = max(communicator.exchange(_seconds_of(task_for(side))))
        if seconds <= LONGEST_GEMM or not rates:
            rates[side] = side**3 / seconds
        if seconds > TRIAL_SECONDS:
            break
    return max(rates, key=rates.__getitem__)


def _seconds_of(task: Task) -> float:
    """The least of a few steps, the first of which may be slow."""
    step_times: list[float] = []
    while len(step_times) < 2 or sum(step_times[1:]) < TRIAL_SECONDS:
        start = pauses.clock()
        task.step()
        task.wait()
        step_times.append(pauses.clock() - start)
    return min(step_times)
