"""A process and its descendants, from /proc. psutil would cost several times our whole budget."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_ATTEMPTS = 4


def read_proc(path: str) -> bytes:
    """Empty if the process is gone, or hidden from us."""
    try:
        descriptor = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(descriptor, 8192)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def labelled_number(text: bytes, label: bytes) -> int | None:
    start = text.find(b"\n" + label)
    return None if start < 0 else int(text[start + 1 + len(label) :].split(None, 1)[0])


class ProcessStat(NamedTuple):
    parent: int
    is_fork: bool  # it began with its parent's memory
    children_seconds: float  # CPU time of the descendants that it has waited for


def read_stat(pid: int) -> ProcessStat | None:
    fields = read_proc(f"{pid}/stat").rpartition(b")")[2].split(None, 15)
    if not fields or fields[0] == b"X":
        return None
    waited_for = (int(fields[13]) + int(fields[14])) / _TICKS
    return ProcessStat(int(fields[1]), bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), waited_for)


class Tree:
    """The monitoring process itself is never counted, whether it is the root or a child."""

    def __init__(self, root: int) -> None:
        self.root, self.monitor_pid = root, os.getpid()
        self.members: dict[int, ProcessStat] = {}  # parents before children
        self.is_exact = False  # no process moved its totals to its parent while we read
        self._pids = [root]
        self._known_pids = {str(root), str(self.monitor_pid)}
        self._newest = b""

    @property
    def pids(self) -> list[int]:
        return [pid for pid in self.members if pid != self.monitor_pid]

    def refresh(self) -> None:
        self._discover()
        for _ in range(_ATTEMPTS):
            self.members = {pid: found for pid in self._pids if (found := read_stat(pid))}
            self.is_exact = len(self.members) == len(self._pids)
            if self.is_exact:
                return
            self._pids = list(self.members)
            time.sleep(0.001)  # for the parent to take over the totals

    def _discover(self) -> None:
        newest = read_proc("loadavg").rpartition(b" ")[2]
        if newest == self._newest and len(newest) > 2:  # a sandbox's /proc may always say 0
            return
        self._newest = newest
        listed = set(os.listdir("/proc"))  # noqa: PTH208 (a Path for each is too slow)
        fresh = [int(name) for name in listed - self._known_pids if name.isdigit()]
        self._known_pids = listed
        parents = {pid: found.parent for pid in fresh if (found := read_stat(pid))}
        ours = set(self._pids)
        while joining := [pid for pid in parents if parents[pid] in ours and pid not in ours]:
            self._pids += joining
            ours.update(joining)


class TreeCounter:
    """The growth of a total that each process passes to its parent when it is waited for."""

    def __init__(self, tree: Tree, read: Callable[[int], float | None]) -> None:
        self._tree, self._read = tree, read
        self._each: dict[int, float] = {}
        self._sum: float | None = None
        self._grown = 0.0

    def read(self) -> float | None:
        each = {}
        for pid in self._tree.members:
            if (value := self._read(pid)) is None and read_stat(pid) is None:
                return None  # it has just gone, and its parent was read too early
            each[pid] = self._each.get(pid, 0.0) if value is None else value
        if not self._tree.is_exact:
            return None
        total = sum(each.values())
        # A process that nobody in the tree waited for takes its total away with it.
        self._grown += 0.0 if self._sum is None else max(0.0, total - self._sum)
        self._each, self._sum = each, total
        return self._grown


def cpu_counter(tree: Tree) -> TreeCounter:
    def seconds(pid: int) -> float | None:
        try:  # the process's CPU clock is exact, where /proc counts in ticks of 10 ms
            own = 0.0 if pid == tree.monitor_pid else time.clock_gettime(~pid << 3 | 2)
        except OSError:
            return None
        return own + tree.members[pid].children_seconds

    return TreeCounter(tree, seconds)
