"""The tree's memory, with what its processes share counted once.

PSS is exact but walks every page, so it is read seldom. In between, each process's share moves
with its anonymous memory, which is cheap to read. A lone process shares with nobody in the tree,
so its resident size serves.
"""

import time
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from trainmark.monitors.base import Channel, Spike, Target, Value
from trainmark.monitors.process_tree import labelled_number, read_proc, read_stat
from trainmark.monitors.system import KernelMonitor

_PSS_SHARE_OF_A_CORE = 0.002
_PSS_SHORTEST_PERIOD = 0.5
_PSS_MAX_DELAY = 2.0  # seconds to wait for a sample in which no process is new


class Sizes(NamedTuple):
    resident: int
    anonymous: int
    high_water: int


def read_sizes(pid: int) -> Sizes | None:
    """None for a process that has released its memory."""
    text = read_proc(f"{pid}/status")
    resident = labelled_number(text, b"VmRSS:")
    if not resident:
        return None
    anonymous, high_water = labelled_number(text, b"RssAnon:"), labelled_number(text, b"VmHWM:")
    return Sizes(resident * 1024, (anonymous or 0) * 1024, (high_water or resident) * 1024)


class Memory(KernelMonitor):
    name = "memory"
    channels: ClassVar = {"used": Channel("bytes")}

    def start(self, target: Target) -> None:
        super().start(target)
        self._sizes: dict[int, Sizes] = {}
        # By process and whether it is a fork: its share less its anonymous memory.
        self._offsets: dict[tuple[int, bool], int] = {}
        self._total: int | None = None
        self._pss_due, self._pss_refused = time.monotonic(), False

    def sample(self) -> Mapping[str, Value]:
        sizes = {pid: found for pid in self.target.tree.pids if (found := read_sizes(pid))}
        if not sizes:
            return {}
        total = self._estimate(sizes)
        peak = max(total, *(self._peak_through(pid, now, total) for pid, now in sizes.items()))
        self._sizes, self._total = sizes, total
        return {"used": Spike(total, peak)}

    def stop(self) -> Iterable[str]:
        if self._pss_refused:
            yield "PSS could not be read, so memory is an estimate from resident sizes."

    def _estimate(self, sizes: dict[int, Sizes]) -> int:
        members = self.target.tree.members
        keys = [(pid, members[pid].is_fork) for pid in sizes]
        known = [key for key in keys if key in self._offsets]
        self._offsets = {
            key: self._offsets[key] if key in self._offsets else self._first_offset(key[0], sizes)
            for key in keys
        }
        if len(sizes) == 1:
            self._offsets = {keys[0]: (only := sizes[keys[0][0]]).resident - only.anonymous}
        elif time.monotonic() > self._pss_due + (0 if known == keys else _PSS_MAX_DELAY):
            self._read_pss(known)  # a new process may still be borrowing its parent's pages
        shares = (max(0, sizes[pid].anonymous + each) for (pid, _), each in self._offsets.items())
        return max(sum(shares), *(each.resident for each in sizes.values()))

    def _first_offset(self, pid: int, sizes: dict[int, Sizes]) -> int:
        member = self.target.tree.members[pid]
        if not member.is_fork or pid == self.target.tree.root:
            return 0
        # Until PSS says otherwise, as much of it as can be is the parent's.
        return -min(sizes[pid].anonymous, sizes.get(member.parent, sizes[pid]).anonymous)

    def _read_pss(self, keys: list[tuple[int, bool]]) -> None:
        began = time.thread_time()
        offsets = {}
        for key in keys:
            before = read_sizes(key[0])
            pss = labelled_number(read_proc(f"{key[0]}/smaps_rollup"), b"Pss:")
            after = read_sizes(key[0])
            if before and after and pss:
                offsets[key] = pss * 1024 - max(before.anonymous, after.anonymous)
            elif after:
                self._pss_refused = True
        # One that left meanwhile passed its share to those read later, which would count it twice.
        if all(
            read_sizes(pid) and (member := read_stat(pid)) and member.is_fork == is_fork
            for pid, is_fork in keys
        ):
            self._offsets |= offsets
        rest = (time.thread_time() - began) / _PSS_SHARE_OF_A_CORE
        self._pss_due = time.monotonic() + max(rest, _PSS_SHORTEST_PERIOD)

    def _peak_through(self, pid: int, now: Sizes, total: int) -> int:
        """The least that the tree held when this process set a new high-water mark."""
        before, tree = self._sizes.get(pid), self.target.tree
        if before is None or self._total is None:
            is_older_than_the_run = self._total is None and tree.root != tree.monitor_pid
            return 0 if is_older_than_the_run else now.high_water
        if now.high_water <= before.high_water:
            return 0
        others = min(self._total - before.resident, total - now.resident)
        return others + now.high_water
