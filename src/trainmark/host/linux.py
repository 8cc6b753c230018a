"""The kernel's help in leaving no process behind. Elsewhere, the process group alone serves."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> None:
    """Even a descendant that leaves its session and its parent stays in our tree."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def volunteer_for_out_of_memory_kill() -> None:
    """If memory runs out, the kernel should end the benchmark and not the user's other work."""
    score = Path("/proc/self/oom_score_adj")
    if score.exists():
        score.write_text("1000")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def exit_now() -> NoReturn:
    """A framework's own shutdown takes up to seconds, and may hang."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
