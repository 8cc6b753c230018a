"""What else used the cores and the GPU while a peak was measured.

The worker that stores a peak looks for itself: the monitors may be off, and their series are
judged only later, on the launcher's machine.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainmark.accelerators.cuda import Gpu
from trainmark.machine.doubts import THROTTLE_BITS, Doubt, cpu_doubts, gpu_doubts, is_crowded
from trainmark.machine.limits import allowed_cpus
from trainmark.monitors.base import Target, UnavailableError, Value
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.system import Contention
from trainmark.timing.communicator import Communicator

_SUCCESS, _INSUFFICIENT_SIZE = 0, 7  # of NVML's calls
_CORES_PER_RANK = 0.02  # allowed for each rank's agent and launcher, which are no neighbours


class CpuSeconds(NamedTuple):
    """Running totals. Those that this kernel does not count stay at 0."""

    wall: float
    own: float
    busy: float  # of the allowed cores, by any process
    steal: float
    throttled: float


class GpuState(NamedTuple):
    processes: int = 0
    throttle_bits: int = 0


class Disturbances:
    def __init__(self, gpu: Gpu | None, communicator: Communicator, ranks_here: list[int]) -> None:
        self._gpu, self._communicator, self._ranks_here = gpu, communicator, ranks_here
        self._cpu_reader, self._gpu_reader = CpuReader(), gpu and GpuReader(gpu.uuid)
        self._cpu: list[CpuSeconds] = []
        self._states: list[GpuState] = []

    def sample(self) -> None:
        """Call before the first block and after each, with the clock stopped."""
        self._cpu.append(self._cpu_reader.read())
        self._states.append(self._gpu_reader.read() if self._gpu_reader else GpuState())

    def during(self, blocks: int) -> list[Doubt]:
        """On any rank, in so many of the latest blocks. Every rank makes this call."""
        own = [*self._on_cpu(blocks), *self._on_gpu(blocks)]
        return [Doubt(*doubt) for each in self._communicator.exchange(own) for doubt in each]

    def _on_cpu(self, blocks: int) -> Iterator[Doubt]:
        first, last, cpus = self._cpu[-blocks - 1], self._cpu[-1], allowed_cpus()
        wall = max(last.wall - first.wall, 1e-9)
        cores = CpuSeconds(*((b - a) / wall for a, b in zip(first, last, strict=True)))
        everyone = self._communicator.exchange([cores.own, sorted(cpus)])
        here = (everyone[rank] for rank in self._ranks_here)
        ours = [used for used, theirs in here if cpus.intersection(theirs)]
        others = cores.busy - sum(ours) - _CORES_PER_RANK * (len(ours) - 1)
        if self._gpu and not is_crowded(cores.busy, len(cpus)):  # a GPU needs only one free core
            others = 0.0
        return cpu_doubts(len(cpus), sum(ours), others, cores.steal, cores.throttled)

    def _on_gpu(self, blocks: int) -> Iterator[Doubt]:
        if not self._gpu:
            return
        states = self._states[-blocks:]
        # Any of the host's ranks may be on this GPU. A power cap is part of what a card can do.
        counts = {"shared": sum(state.processes > len(self._ranks_here) for state in states)}
        for reason in ("thermal", "hardware"):
            counts[reason] = sum(bool(s.throttle_bits & THROTTLE_BITS[reason]) for s in states)
        for reason, count in counts.items():
            yield from gpu_doubts(self._gpu.uuid, reason, count / blocks)


class CpuReader:
    def __init__(self) -> None:
        self._monitor: Contention | None = Contention()
        try:
            self._monitor.start(Target(Tree(os.getpid()), os.environ))
        except UnavailableError:
            self._monitor = None

    def read(self) -> CpuSeconds:
        found: Mapping[str, Value] = {}
        if self._monitor:
            with contextlib.suppress(OSError):  # without /proc
                self._monitor.target.tree.refresh()
                found = self._monitor.sample()
        # A monitor never counts its own process as the run's, so we are among its others.
        totals = map(found.get, ("other_processes", "steal", "throttled"))
        known = (total if isinstance(total, float) else 0.0 for total in totals)
        return CpuSeconds(time.monotonic(), time.process_time(), *known)


class GpuReader:
    """NVML through ctypes, since the measured environment may lack pynvml."""

    def __init__(self, uuid: str) -> None:
        self._card = ctypes.c_void_p()
        with contextlib.suppress(OSError, AttributeError):
            self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
            if self._nvml.nvmlInit_v2() == _SUCCESS:
                self._nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(self._card))

    def read(self) -> GpuState:
        """A query that this driver lacks or refuses shows no disturbance."""
        count, bits = ctypes.c_uint(0), ctypes.c_ulonglong(0)
        self._ask("nvmlDeviceGetComputeRunningProcesses_v3", count, None)  # no list: just its size
        self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", bits)
        return GpuState(count.value, bits.value)

    def _ask(self, name: str, answer: ctypes.c_uint | ctypes.c_ulonglong, *more: None) -> None:
        query = getattr(self._nvml, name, None) if self._card else None
        status = query and query(self._card, ctypes.byref(answer), *more)
        if status not in (_SUCCESS, _INSUFFICIENT_SIZE):
            answer.value = 0
