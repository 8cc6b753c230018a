"""The monitors that read the Linux kernel's counters: CPU, disk, network and energy."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar

from trainmark.machine import limits
from trainmark.machine.limits import allowed_cores, read_words
from trainmark.monitors.base import Channel, Monitor, Target, UnavailableError, Unknown, Value
from trainmark.monitors.process_tree import TreeCounter, cpu_counter, labelled_number, read_proc

_IO_LABELS = {"read": b"read_bytes:", "written": b"write_bytes:"}
NETWORK_COUNTERS = Path("/proc/net/dev")
INTERFACES = Path("/sys/class/net")
POWERCAP = Path("/sys/class/powercap")

STAT = Path("/proc/stat")


class KernelMonitor(Monitor):
    """These share one thread, which refreshes the tree just before it samples them."""

    may_block = False

    def start(self, target: Target) -> None:
        if sys.platform != "linux":
            raise UnavailableError("This monitor needs Linux.")
        super().start(target)


class Cpu(KernelMonitor):
    """The process tree's CPU use, including children too short-lived to be sampled."""

    name = "cpu"
    channels: ClassVar = {
        "cores": Channel("cores", "rate"),
        "share_of_allowed": Channel("fraction", "rate"),
    }

    def start(self, target: Target) -> None:
        super().start(target)
        self._seconds, self._allowed = cpu_counter(target.tree), allowed_cores()

    def sample(self) -> Mapping[str, Value]:
        seconds = self._seconds.read()
        if seconds is None:
            return {}
        return {"cores": seconds, "share_of_allowed": seconds / self._allowed}


def _io_bytes(label: bytes, pid: int) -> int | None:
    return labelled_number(read_proc(f"{pid}/io"), label)


class Disk(KernelMonitor):
    """The process tree's storage I/O. Reads from the page cache are not counted."""

    name = "disk"
    channels: ClassVar = dict.fromkeys(_IO_LABELS, Channel("bytes/s", "rate"))
    shortest_period = 1.0

    def start(self, target: Target) -> None:
        super().start(target)
        if _io_bytes(_IO_LABELS["read"], target.tree.root) is None:
            raise UnavailableError("This kernel does not report disk I/O by process.")
        self._totals = {
            name: TreeCounter(target.tree, partial(_io_bytes, label))
            for name, label in _IO_LABELS.items()
        }

    def sample(self) -> Mapping[str, Value]:
        totals = {name: counter.read() for name, counter in self._totals.items()}
        return {} if None in totals.values() else totals


def _network_counters() -> dict[str, list[str]]:
    rows = (line.partition(":") for line in NETWORK_COUNTERS.read_text().splitlines()[2:])
    return {name.strip(): fields.split() for name, _, fields in rows}


class Network(KernelMonitor):
    """The whole machine's or container's traffic: the kernel does not count it by process."""

    name = "network"
    channels: ClassVar = dict.fromkeys(("received", "sent"), Channel("bytes/s", "rate"))
    shortest_period = 1.0

    def start(self, target: Target) -> None:
        super().start(target)
        names = [name for name in _network_counters() if name != "lo"]
        # Bridges and tunnels repeat the traffic of the cards beneath them.
        self._names = [name for name in names if (INTERFACES / name / "device").exists()] or names
        if not self._names:
            raise UnavailableError("The only network interface is loopback.")

    def sample(self) -> Mapping[str, Value]:
        counters = _network_counters()
        return {
            channel: sum(int(counters[name][column]) for name in self._names)
            for channel, column in (("received", 0), ("sent", 8))
        }


class Rapl(KernelMonitor):
    """The energy of the machine's CPU packages."""

    name = "rapl"
    channels: ClassVar = {"energy": Channel("W", "rate")}

    def start(self, target: Target) -> None:
        super().start(target)
        # The other zones are parts of a package, or hold the packages.
        packages = [
            zone
            for zone in POWERCAP.glob("intel-rapl:*")
            if "".join(read_words(zone / "name")).startswith("package")
        ]
        if not packages:
            raise UnavailableError("This machine has no RAPL energy counters.")
        try:
            self._last = {zone: _microjoules(zone) for zone in packages}
        except PermissionError:
            raise UnavailableError("Only root may read this machine's RAPL counters.") from None
        self._total = 0

    def sample(self) -> Mapping[str, Value]:
        for zone, before in self._last.items():
            now = self._last[zone] = _microjoules(zone)
            wrapped = _microjoules(zone, "max_energy_range_uj") if now < before else 0
            self._total += now - before + wrapped
        return {"energy": self._total / 1e6}


def _microjoules(zone: Path, file: str = "energy_uj") -> int:
    return int((zone / file).read_text())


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
