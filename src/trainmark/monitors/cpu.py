"""The tree's CPU use, with that of children too short-lived to be seen."""

from collections.abc import Mapping
from typing import ClassVar

from trainmark.machine.limits import allowed_cores
from trainmark.monitors.base import Channel, Target, Value
from trainmark.monitors.kernel import KernelMonitor
from trainmark.monitors.process_tree import cpu_tally


class Cpu(KernelMonitor):
    name = "cpu"
    channels: ClassVar = {
        "cores": Channel("cores", "rate"),
        "share_of_allowed": Channel("fraction", "rate"),
    }

    def start(self, target: Target) -> None:
        super().start(target)
        self._seconds, self._allowed = cpu_tally(target.tree), allowed_cores()

    def sample(self) -> Mapping[str, Value]:
        seconds = self._seconds.read()
        if seconds is None:
            return {}
        return {"cores": seconds, "share_of_allowed": seconds / self._allowed}
