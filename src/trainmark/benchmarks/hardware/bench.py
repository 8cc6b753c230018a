"""What the hardware benchmarks share: their device, its memory, and its kernels."""

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainmark.accelerators.cuda import Gpu
from trainmark.benchmarks.hardware.disturbances import Disturbances
from trainmark.benchmarks.hardware.figures import Figure, fixed_loop_options
from trainmark.benchmarks.peaks import COPY, Peaks
from trainmark.benchmarks.resolve import Resolution, RunLength
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.paths import cache_dir
from trainmark.core.reporter import Reporter
from trainmark.core.result import Machine, Settings, Software
from trainmark.frameworks import GPU_EXPECTED_VARIABLE
from trainmark.frameworks.runtime import Runtime, python_facts, start_runtime, threads_in
from trainmark.kernels.interface import Kernels
from trainmark.machine.limits import available_memory, cache_bytes
from trainmark.machine.packages import with_missing_packages
from trainmark.spec.hardware import HardwareSpec, SweptSpec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import Communicator
from trainmark.timing.stopping import LoopOptions

CACHES_EXCEEDED = 4  # STREAM's rule for an array that is well past them


@dataclass(frozen=True)
class Bench:
    report: Reporter
    communicator: Communicator
    gpu: Gpu | None
    threads: int
    peaks: Peaks
    is_distributed: bool

    @property
    def device(self) -> str:
        return "gpu" if self.gpu else "cpu"

    def loop_options(self, length: RunLength) -> LoopOptions:
        return length.loop_options(costly_ends=bool(self.gpu) or self.is_distributed)

    def iteration_options(self, spec: SweptSpec, default: int, resolved: Resolution) -> LoopOptions:
        """A count of iterations is the length, unless a limit on time is given instead."""
        count = getattr(spec, "iterations", None) or spec.steps
        if count is None and (spec.min_time is not None or spec.max_time is not None):
            length = RunLength.of(spec).with_time_limits(self.device)
            resolved.add(**vars(length))
            return self.loop_options(length)
        resolved.add(iterations=count or default, steps=None)
        return fixed_loop_options(spec, count or default)

    def require_memory(self, on_host: float, on_gpu: float = 0) -> None:
        """For each rank. Ranks ask before they agree to start, so none has taken any yet."""
        needs = [("host", on_host * len(self.peaks.ranks_here), available_memory())]
        if self.gpu:
            import torch

            needs.append(("GPU", on_gpu, torch.cuda.mem_get_info()[0]))
        for where, needed, free in needs:
            if needed > free:
                raise UsageError(
                    f"That size needs {needed / 2**30:,.1f} GiB of {where} memory, and "
                    f"{free / 2**30:,.1f} GiB are free. Lower --size."
                )

    def past_caches(self) -> int:
        """The bytes of a rank's array that no cache helps with."""
        if self.gpu:
            import torch

            card = torch.cuda.get_device_properties(torch.cuda.current_device())
            return CACHES_EXCEEDED * int(card.L2_cache_size)
        return CACHES_EXCEEDED * cache_bytes(self.peaks.cpus) // len(self.peaks.ranks_here)

    def load_numba(self) -> None:
        """Before any of its kernels are imported, since it reads its variables once."""
        self.report.progress("Loading Numba, and compiling for the first run")
        os.environ["NUMBA_NUM_THREADS"] = str(self.threads)
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_dir() / "numba"))
        numba = with_missing_packages(lambda: importlib.import_module("numba"))
        numba.get_num_threads()  # starts them
        settings = Settings.of({"numba_threading": numba.threading_layer()})
        self.report.emit(
            Facts(software=Software.of({"numba": numba.__version__}), settings=settings)
        )

    def kernels(self) -> Kernels:
        if not self.gpu:
            self.load_numba()
            from trainmark.kernels.cpu import CpuKernels

            return CpuKernels()
        from trainmark.frameworks.torch.runtime import missing_tools

        if missing := missing_tools(self.gpu):
            raise UsageError(f"The GPU's kernels cannot be compiled here: {missing}.")
        import triton

        from trainmark.kernels.gpu import GpuKernels

        self.report.emit(Facts(software=Software.of({"triton": triton.__version__})))
        return GpuKernels()

    def disturbances(self) -> Disturbances:
        return Disturbances(self.gpu, self.communicator, self.peaks.ranks_here)

    def keep_peaks(self, peaks: Mapping[str, Figure], others: Sequence[Figure] = ()) -> None:
        """Keep them all, or none if any of these figures is in doubt."""
        causes = [doubt.text for figure in (*others, *peaks.values()) for doubt in figure.doubts]
        if causes:
            advice = "Measure it again on an idle machine, with the default length."
            self.report.note(f"No peak was kept. {causes[0]} {advice}")
            return
        failure = None
        try:
            for what, figure in peaks.items():
                self.peaks.save_peak(what, figure.rank_rates)
        except OSError as error:
            failure = str(error)
        if failure := next(filter(None, self.communicator.exchange(failure)), None):
            advice = "Set TRAINMARK_CACHE to a folder that you can write."
            self.report.note(f"The peak could not be stored: {failure}. {advice}")

    def report_traffic(self, rate: float, suffix: str = "") -> None:
        """The whole job's GB/s, and its share of what `run bandwidth` measured."""
        peak = self.peaks.of_job(COPY, self.report)
        self.report.metric(f"bandwidth{suffix}", rate, "GB/s", "higher")
        self.report.metric(f"bandwidth_share{suffix}", peak and rate / peak, "fraction", "higher")


def open_bench(
    spec: HardwareSpec,
    plan: Plan,
    resolved: Resolution,
    report: Reporter,
    communicator: Communicator,
    runtime: Runtime | None = None,
) -> Bench:
    """Only a GPU needs PyTorch."""
    if not runtime and (plan.device == "gpu" or os.environ.get(GPU_EXPECTED_VARIABLE)):
        runtime = start_runtime(spec, plan, report, communicator)
    if runtime:
        gpu, threads = runtime.gpu, runtime.threads()
    else:
        report.emit(Facts(software=python_facts(), machine=Machine(gpu=None)))
        dataclasses.replace(plan, device="cpu").check(spec)
        gpu, threads = None, threads_in("OMP_NUM_THREADS")
    peaks = Peaks(spec, communicator, gpu=gpu, devices=plan.devices, threads=threads)
    bench = Bench(report, communicator, gpu, threads, peaks, plan.is_distributed(spec))
    resolved.add(device=bench.device, threads=threads)
    return bench
