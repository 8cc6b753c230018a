"""The bandwidth benchmark: STREAM on a CPU, and transfers on GPUs."""

import numpy as np

from trainmark.benchmarks.hardware.bench import Bench, open_bench
from trainmark.benchmarks.hardware.figures import Figure, Figures, Task
from trainmark.benchmarks.peaks import COPY
from trainmark.benchmarks.resolve import Resolution
from trainmark.core.reporter import Reporter
from trainmark.spec.hardware import BandwidthSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

ITERATIONS = 30
LEAST_DEFAULT = 2**28  # bytes, for each GPU or for all of a host's CPU ranks
# An iteration makes up to so many copies, as bandwidthTest does, or as many as move these bytes.
MOST_COPIES, ITERATION_BYTES = 100, {"cpu": 2**29, "gpu": 2**32}
TRIAD_FACTOR = 3.0


def run(
    spec: BandwidthSpec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> None:
    with Resolution(spec, plan, report) as resolved:
        bench = open_bench(spec, plan, resolved, report, communicator)
        least = LEAST_DEFAULT // (1 if bench.gpu else len(bench.peaks.ranks_here))
        past_caches = max(communicator.exchange(bench.past_caches()))
        size = plan.size or max(communicator.exchange(max(least, past_caches))) // 8 * 8
        largest = max(spec.size, default=size)  # it must fit before a sweep's first point runs
        # PyTorch rounds pinned memory up to a power of two, and keeps it once it is freed.
        bench.require_memory(on_host=3.5 * largest, on_gpu=(3 if plan.devices > 1 else 2) * largest)
        options = bench.iteration_options(spec, ITERATIONS, resolved)
        resolved.add(size=[size], memory=(spec.memory or "pinned") if bench.gpu else None)
        kinds = 1 if spec.memory else 2
        resolved.require_agreement(bench.gpu, communicator, {"the kinds of --memory": kinds})
    figures = Figures("GB", options, report, communicator, bench.disturbances())
    copies = min(MOST_COPIES, max(1, ITERATION_BYTES[bench.device] // size))
    report.metric("bytes", size, "bytes")
    if bench.gpu:
        from trainmark.benchmarks.hardware.transfers import measure_transfers

        copy = measure_transfers(size, spec.memory, plan.devices, copies, figures, bench)
    else:
        copy = _stream(size // 8, copies, figures, bench)
    if size >= (past_caches or least):
        bench.keep_peaks({COPY: copy}, [figures.headline or copy])
    else:
        report.note("The arrays may fit partly in cache, so this rate is not stored as the peak.")


def _stream(count: int, copies: int, figures: Figures, bench: Bench) -> Figure:
    """Returns the copy's figure."""
    kernels = bench.kernels()
    from trainmark.kernels import cpu

    out, x, y = (kernels.zeros(count) for _ in range(3))
    # Whole numbers, so that every sum is exact, and different at each place.
    x[:] = np.arange(1, count + 1, dtype=np.uint32 if count < 2**32 else np.uint64)
    y[:] = x[::-1]

    def task(arrays: int, is_triad: bool) -> Task:
        def step() -> None:
            for _ in range(copies):
                if is_triad:
                    kernels.add_scaled(x, TRIAD_FACTOR, y, out)
                else:
                    cpu.copy(x, 1.0, out)

        def check() -> str | None:
            wrong = cpu.count_wrong_and_clear(x, TRIAD_FACTOR * is_triad, y, out)
            return f"{wrong:,} of {count:,} values are wrong." if wrong else None

        return Task(
            step, kernels.wait, check, arrays * out.nbytes * copies * bench.communicator.size / 1e9
        )

    figures.add("triad", task(3, is_triad=True))
    return figures.add("copy", task(2, is_triad=False))
