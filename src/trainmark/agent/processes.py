"""The agent's descendants: finding, pausing, signalling and killing them."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from trainmark.core import pauses

_strangers: set[psutil.Process] = set()


def disown_children() -> None:
    """The login shell that became the agent may have started jobs, which are not the run's."""
    _strangers.update(psutil.Process().children())


def descendants(
    spared: Callable[[psutil.Process], bool] = lambda _: False, root: psutil.Process | None = None
) -> list[psutil.Process]:
    """The living ones, parents first, without the trees of those that are `spared`."""
    root, children, family = root or psutil.Process(), defaultdict(list), []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = root.children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.Error):
            is_alive = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            if is_alive and process not in _strangers and not spared(process):
                children[process.ppid()].append(process)
    found = children[root.pid]
    for process in found:
        found += children[process.pid]
    return found


def in_sessions(family: list[psutil.Process], *sessions: int) -> list[psutil.Process]:
    found = []
    for process in family:
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) in sessions:
                found.append(process)
    return found


def signal_each(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_descendants() -> None:
    """Until none lives, since one may fork while we kill another."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and (living := descendants()):
        for process in living:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


class TreePause:
    """Stops our descendants, and lets them go on. The recorded pause lies within the real one."""

    def __init__(self) -> None:
        self._stopped: list[psutil.Process] = []
        self._known: list[psutil.Process] = []  # a search takes milliseconds, so these go first

    def __call__(self, paused: bool) -> None:
        if not paused:
            pauses.record(False)
            self._known = self._stopped.copy()
            while self._stopped:
                with contextlib.suppress(psutil.Error):
                    self._stopped.pop().resume()
            return
        seen: set[psutil.Process] = set()
        # Until there are no more, since one may fork while we stop another.
        while fresh := self._known or [p for p in descendants(_is_our_helper) if p not in seen]:
            self._known = []
            seen.update(fresh)
            for process in fresh:
                with contextlib.suppress(psutil.Error):
                    if process.status() != psutil.STATUS_STOPPED:
                        process.suspend()
                        self._stopped.append(process)
            pauses.record(True)


def _is_our_helper(process: psutil.Process) -> bool:
    """A watched script may use trainmark itself, whose helpers must run to notice the pause."""
    return " ".join(process.cmdline()).endswith(("/boot.py agent", "/boot.py observer"))
