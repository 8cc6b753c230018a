"""The kernel's help in leaving no process behind. Elsewhere, the process group alone serves."""

import contextlib
import ctypes
import os
import platform
import signal
import sys
from pathlib import Path
from typing import IO, NoReturn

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


def reset_peak_memory() -> None:
    """Or an earlier, higher peak of this process would hide those to come."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def given_environment() -> dict[str, str]:
    """Ours, without the LC_CTYPE that Python sets for itself where it finds no locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with contextlib.suppress(OSError):
            at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            del environment["LC_CTYPE"]
            for entry in at_start:
                if entry.startswith("LC_CTYPE="):
                    environment["LC_CTYPE"] = entry.partition("=")[2]
    return environment


def take_standard_output() -> IO[str]:
    """Keep it for events, so that a monitor that prints cannot corrupt them."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return channel


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def exit_now() -> NoReturn:
    """A framework's own shutdown takes up to seconds, and may hang."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def map_allocations_from(size: int) -> None:
    """Where glibc keeps all freed memory, have it return blocks of this many bytes or more."""
    if os.environ.get("MALLOC_MMAP_MAX_") == "0" and platform.libc_ver()[0] == "glibc":
        mmap_threshold, mmap_max, mallopt = -3, -4, ctypes.CDLL(None).mallopt
        if mallopt(mmap_threshold, size):  # before 2.35, it refuses so large a size
            mallopt(mmap_max, 65_536)
