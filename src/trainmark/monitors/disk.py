"""What the tree reads from and writes to storage. Reads from the page cache are not counted."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from trainmark.monitors.base import Channel, Target, UnavailableError, Value
from trainmark.monitors.kernel import KernelMonitor
from trainmark.monitors.process_tree import Tally, labelled_number, read_proc

_LABELS = {"read": b"read_bytes:", "written": b"write_bytes:"}


def _bytes(label: bytes, pid: int) -> int | None:
    return labelled_number(read_proc(f"{pid}/io"), label)


class Disk(KernelMonitor):
    name = "disk"
    channels: ClassVar = dict.fromkeys(_LABELS, Channel("bytes/s", "rate"))
    shortest_period = 1.0

    def start(self, target: Target) -> None:
        super().start(target)
        if _bytes(_LABELS["read"], target.tree.root) is None:
            raise UnavailableError("This kernel does not show a process's input and output.")
        self._tallies = {
            name: Tally(target.tree, partial(_bytes, label)) for name, label in _LABELS.items()
        }

    def sample(self) -> Mapping[str, Value]:
        totals = {name: tally.read() for name, tally in self._tallies.items()}
        return {} if None in totals.values() else totals
