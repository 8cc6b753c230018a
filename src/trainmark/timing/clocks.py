"""Clocks that time single steps without making the host wait for the device."""

import time
from itertools import pairwise
from typing import Protocol


class Clock(Protocol):
    def mark(self) -> None:
        """Note the moment at which the work queued so far ends."""

    def intervals(self) -> list[float]:
        """Seconds between the marks, which are then forgotten. Call after waiting."""


class HostClock:
    """For steps that have finished when they return."""

    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        marks, self._marks = self._marks, []
        return [after - before for before, after in pairwise(marks)]


class NoClock:
    """For a device that queues work and offers no events: the host's times would be wrong."""

    def mark(self) -> None:
        pass

    def intervals(self) -> list[float]:
        return []
