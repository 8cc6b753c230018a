"""The one process that an agent starts, with its monitors, and what its tree used in all."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainmark.accelerators.nvml import offers_gpu
from trainmark.core.events import ProcessEnded, ProcessStarted, ResourceUsage
from trainmark.monitors import make_monitors
from trainmark.monitors.base import Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Sampler
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan

if TYPE_CHECKING:
    from trainmark.agent.main import Agent


def make_sampler(spec: Spec, monitors: tuple[str, ...], target: Target) -> Sampler:
    return Sampler([] if spec.no_monitors else make_monitors(monitors), target, spec.monitor_rate)


def wants_gpu(spec: Spec, machine: Mapping[str, Any]) -> bool:
    offered = spec.device == "auto" and offers_gpu(machine, {**os.environ, **spec.env})
    return offered or spec.device == "gpu" or bool(getattr(spec, "gpus", ()))


def in_threads(tasks: Iterable[Callable[[], None]]) -> list[threading.Thread]:
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    return threads


class Child:
    def __init__(self, agent: "Agent", plan: Plan, environment: Mapping[str, str]) -> None:
        self._watchdog, self._report = agent.watchdog, agent.report
        self.target = Target(Tree(os.getpid()), environment)
        self.sampler = make_sampler(agent.spec, plan.paths.monitors, self.target)
        self._usages: list[resource.struct_rusage] = []
        self._is_client = False

    def look_at(self, root: int | None) -> None:
        """Our child is only a container engine's client, and the work is in another tree."""
        self._is_client = True
        if root:
            self.target.tree = Tree(root)
        else:
            self.sampler = Sampler([], self.target, 1)
            self._report.note("The container's processes are out of sight, so none was monitored.")

    def start(self, command: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
        return self.begin(lambda: subprocess.Popen(command, env=self.target.environment, **streams))

    def begin(self, start: Callable[[], "subprocess.Popen[bytes]"]) -> "subprocess.Popen[bytes]":
        self._watchdog.running.wait()
        self.sampler.start()
        self._report.emit(ProcessStarted())
        self._process = start()
        self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._watchdog.watch_worker()
        return self._process

    def wait(self) -> int:
        """Its exit status. Orphans that the agent adopted are waited for on the way."""
        while True:
            pid, status, usage = os.wait4(-1, 0)
            self._usages.append(usage)
            if pid == self._process.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self.mark_end()
                return self._process.returncode

    def mark_end(self) -> None:
        self._watchdog.forget_worker()
        self._report.emit(ProcessEnded())

    def finish(self, status: int | None = None) -> None:
        """Report the monitors and the totals."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                self._usages.append(ended[2])
        self.sampler.finish(self._report)
        peak = seconds = None
        if not self._is_client:
            largest = max(usage.ru_maxrss for usage in self._usages)
            # A child's peak starts from that of the agent, so a smaller one says nothing.
            if largest > 1.05 * self._own_peak:
                peak = largest * (1 if sys.platform == "darwin" else 1024)
            seconds = sum(usage.ru_utime + usage.ru_stime for usage in self._usages)
        self._report.emit(ResourceUsage(peak_memory=peak, cpu_time=seconds, status=status))
