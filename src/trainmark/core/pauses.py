"""When the measured process was paused, by Ctrl-Z or between turns, and a clock without that.

A stopped process cannot tell that it was, so another records it in a file that both have open:
readings of `time.perf_counter`, which begin and end pauses in turn.
"""

import array
import functools
import math
import os
import time

_READING_BYTES = 8

_descriptor: int | None = None


@functools.cache
def _file_of(pid: int) -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def create() -> int:
    """The descriptor of this process's file, for other processes to `attach`."""
    attach(descriptor := _file_of(os.getpid()))
    return descriptor


def attach(descriptor: int) -> None:
    global _descriptor
    _descriptor = descriptor


def _readings() -> "array.array[float]":
    size = 0 if _descriptor is None else os.fstat(_descriptor).st_size
    return array.array("d", os.pread(_descriptor, size, 0) if _descriptor and size else b"")


def record(paused: bool) -> None:
    """Saying the same twice changes nothing, so several may watch one process."""
    if _descriptor is not None and (known := len(_readings())) % 2 != paused:
        reading = array.array("d", [time.perf_counter()])
        os.pwrite(_descriptor, reading.tobytes(), known * _READING_BYTES)


def is_on() -> bool:
    return len(_readings()) % 2 == 1


def count() -> int:
    """Of the pauses that have begun."""
    return (len(_readings()) + 1) // 2


def between(start: float, end: float) -> float:
    """The seconds of pause between two readings of `time.perf_counter`."""
    readings = [*_readings(), math.inf]
    pauses = zip(readings[::2], readings[1::2], strict=False)
    return sum(max(0.0, min(end, until) - max(start, since)) for since, until in pauses)


def total() -> float:
    return between(-math.inf, time.perf_counter())


def clock() -> float:
    """`time.perf_counter`, less all pauses."""
    now = time.perf_counter()
    return now - between(-math.inf, now)
