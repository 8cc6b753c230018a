"""The HPCG benchmark."""

import math

from trainmark.benchmarks.hardware.bench import Bench, open_bench
from trainmark.benchmarks.resolve import MIN_TIME as MIN_TIME
from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.resolve import RunLength as RunLength
from trainmark.core.reporter import Reporter
from trainmark.machine.limits import physical_memory, usable_memory
from trainmark.spec.hardware import HpcgSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

SIDE, GPU_SIDES = 104, (256, 192, 128)
# For each row of the finest level: on the host, on a GPU, and as the reference counts them.
HOST_BYTES, GPU_BYTES, REFERENCE_BYTES = 950, 560, 715
OFFICIAL_SECONDS, OFFICIAL_SHARE_OF_MEMORY = 1800, 0.25


def run(
    spec: HpcgSpec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> None:
    with Resolution(spec, plan, report) as resolved:
        bench = open_bench(spec, plan, resolved, report, communicator)
        size = spec.size or (min(communicator.exchange(_side(bench))),) * 3
        resolved.add(size=size)
        rows = math.prod(size)
        bench.require_memory(on_host=HOST_BYTES * rows, on_gpu=GPU_BYTES * rows)
        resolved.require_agreement(bench.gpu, communicator)
    kernels = bench.kernels()
    if bench.gpu:
        bench.load_numba()  # the host generates the problem, and solves it as the reference does
    from trainmark.benchmarks.hardware.hpcg.stages import rate_machine  # late: it loads Numba

    seconds = rate_machine(spec, size, kernels, bench)
    memory = bench.gpu.memory if bench.gpu else physical_memory() / len(bench.peaks.ranks_here)
    share = min(communicator.exchange(REFERENCE_BYTES * rows / memory))
    if seconds < OFFICIAL_SECONDS:
        report.note(f"Too short to be official: {seconds:,.1f} s timed, of the 1,800 s required.")
    if share < OFFICIAL_SHARE_OF_MEMORY:
        report.note(f"Too small to be official: it fills {share:.1%} of memory, and must fill 25%.")


def _side(bench: Bench) -> int:
    """From the totals, so that a machine always gets the same one."""
    if not bench.gpu:
        return SIDE
    host = usable_memory() / len(bench.peaks.ranks_here)
    rows = min(bench.gpu.memory / GPU_BYTES, host / HOST_BYTES) / 2
    return next((side for side in GPU_SIDES if side**3 <= rows), SIDE)
