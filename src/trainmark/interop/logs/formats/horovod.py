"""Horovod's synthetic benchmark: one device's rate for each iteration, then the job's total."""

import re
from collections.abc import Iterator

import numpy as np

from trainmark.core.events import Event
from trainmark.interop.logs.run import COUNT, FIGURE, GAP, NUMBER, Match, on
from trainmark.interop.logs.windows import WindowedRun, columns

ROUNDING = 0.05  # of an iteration's rate
EVEN = 0.01  # within this, the plain mean of the rates is as good as work over time


class Horovod(WindowedRun):
    marks = ("Model: ", " img/sec ")
    row = re.compile(rf"Iter #({COUNT}): ({FIGURE}) img/sec per ")

    def __init__(self) -> None:
        super().__init__()
        self.windows.start_up = np.zeros(3)  # which the program has left out already
        self._total: float | None = None
        self._iterations, self._sum = 0, 0.0

    @on(rf"Model:{GAP}(\S{{1,100}})", begins_run=True)
    def model(self, match: Match) -> None:
        self.spec["model"] = match[1]

    @on(rf"Batch size: ({COUNT})[ \t]*$")
    def batch(self, match: Match) -> None:
        self.spec.setdefault("batch_size", int(match[1]))

    @on(rf"Number of ([GC]PU)s: ({COUNT})", begins_run=True)
    def devices(self, match: Match) -> None:
        self.spec |= {"device": match[1].lower(), "devices": int(match[2])}

    @on(rf"Total img/sec on ({COUNT}) (\w{{1,10}})\(s\): ({NUMBER})")
    def total(self, match: Match) -> None:
        self._total = self.only_total(self._total, float(match[3]))
        self.spec |= {"device": match[2].lower(), "devices": int(match[1])}

    def rows(self, rows: list[tuple[str, ...]]) -> int:
        iterations, rates = columns(rows)
        new, count = self.progress.advance(iterations, rates)
        self._iterations += len(new)
        self._sum += float(rates[new].sum())
        self.windows.add(np.ones(len(new)), np.ones(len(new)), 1 / rates[new])
        return count

    def conclude(self) -> None:
        devices, total = self.spec.get("devices"), self._total
        self.conclude_with(total, "Total img/sec")
        self.check_windows(self.windows)
        if not (devices and self.windows.rate):
            return
        rate, plain_mean = devices * self.windows.rate, devices * self._sum / self._iterations
        self.check(total, plain_mean, "its total", "its iterations", devices * ROUNDING)
        if total is None:
            self.throughput(rate)
        # The total is a plain mean of rates. It can be put right if all of them are in the log.
        elif abs(plain_mean - total) <= total * EVEN and rate < total * (1 - EVEN):
            self.throughput(rate)
            self.notes.append(
                f"The log's total, {total:g}, is a plain mean of uneven rates. "
                "This is total work over total time."
            )

    def blocks(self) -> Iterator[Event]:
        return iter(())
