"""The traffic of the whole machine or container: the kernel does not count it by process."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from trainmark.monitors.base import Channel, Target, UnavailableError, Value
from trainmark.monitors.kernel import KernelMonitor

COUNTERS = Path("/proc/net/dev")
INTERFACES = Path("/sys/class/net")


def _counters() -> dict[str, list[str]]:
    rows = (line.partition(":") for line in COUNTERS.read_text().splitlines()[2:])
    return {name.strip(): fields.split() for name, _, fields in rows}


class Network(KernelMonitor):
    name = "network"
    channels: ClassVar = dict.fromkeys(("received", "sent"), Channel("bytes/s", "rate"))
    shortest_period = 1.0

    def start(self, target: Target) -> None:
        super().start(target)
        names = [name for name in _counters() if name != "lo"]
        # Bridges and tunnels repeat the traffic of the cards beneath them.
        self._names = [name for name in names if (INTERFACES / name / "device").exists()] or names
        if not self._names:
            raise UnavailableError("There is no network interface but loopback.")

    def sample(self) -> Mapping[str, Value]:
        counters = _counters()
        return {
            channel: sum(int(counters[name][column]) for name in self._names)
            for channel, column in (("received", 0), ("sent", 8))
        }
