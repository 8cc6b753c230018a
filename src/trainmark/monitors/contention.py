"""What takes the allowed cores away: other processes, the hypervisor, and a cgroup's quota."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from trainmark.machine import limits
from trainmark.monitors.base import Channel, Target, Unknown, Value
from trainmark.monitors.process_tree import cpu_counter
from trainmark.monitors.system import KernelMonitor

STAT = Path("/proc/stat")


class Contention(KernelMonitor):
    """CPU time lost to other processes, the hypervisor and a cgroup's quota."""

    name = "contention"
    channels: ClassVar = {
        "other_processes": Channel("cores", "rate"),
        "steal": Channel("cores", "rate"),
        "throttled": Channel("s/s", "rate"),
    }
    shortest_period = 0.5  # the kernel counts these in ticks of 10 ms

    def start(self, target: Target) -> None:
        super().start(target)
        self._own_seconds = cpu_counter(target.tree)
        self._cpus = {f"cpu{index}" for index in limits.allowed_cpus()}
        self._has_quota = limits.cpu_quota() is not None

    def sample(self) -> Mapping[str, Value]:
        ours = self._own_seconds.read()
        if ours is None:
            return {}
        rows = [line.split(None, 9) for line in STAT.read_text().splitlines() if line[:3] == "cpu"]
        rows = [row for row in rows if row[0] in self._cpus]
        user, nice, system, steal = (
            sum(int(row[column]) for row in rows) / os.sysconf("SC_CLK_TCK")
            for column in (1, 2, 3, 8)
        )
        throttled = limits.throttled_seconds() if self._has_quota else None
        found: dict[str, Value] = {"other_processes": user + nice + system - ours, "steal": steal}
        if not user:
            found = dict.fromkeys(found, Unknown("This kernel does not report CPU time by core."))
        no_quota = Unknown("There is no CPU quota, or it reports no throttling statistics.")
        return found | {"throttled": no_quota if throttled is None else throttled}
