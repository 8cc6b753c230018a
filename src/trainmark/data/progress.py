"""Progress reports for long set-up."""

import time
from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what, done, total

_INTERVAL_SECONDS = 0.2


class Tally:
    """Counts finished work, and reports it at the start, the end and a few times a second."""

    def __init__(self, progress: Progress | None, what: str, total: int) -> None:
        self._progress, self._what, self._total = progress, what, total
        self._done = 0
        self._due = 0.0
        self.add(0)

    def add(self, amount: int = 1) -> None:
        self._done += amount
        if self._progress and (self._done == self._total or time.monotonic() >= self._due):
            self._progress(self._what, self._done, self._total)
            self._due = time.monotonic() + _INTERVAL_SECONDS
