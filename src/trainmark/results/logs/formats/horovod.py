"""Horovod's synthetic benchmark: one device's rate for each iteration, then the job's total."""

import math
import re

from trainmark.results.logs.run import COUNT, FIGURE, GAP, NUMBER, Match, TrainingRun, on
from trainmark.results.logs.windows import Progress, columns

AGREEMENT = 0.01


class Horovod(TrainingRun):
    marks = ("Model: ", " img/sec ")
    row = re.compile(rf"Iter #({COUNT}): ({FIGURE}) img/sec per ")

    def __init__(self) -> None:
        super().__init__()
        self._progress = Progress()
        self._total: float | None = None
        self._windows = 0
        self._rates = self._paces = 0.0  # the sums of the rates, and of their reciprocals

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
        new, count = self._progress.advance(iterations)
        self._windows += len(new)
        self._rates += float(rates[new].sum())
        self._paces += float((1 / rates[new]).sum())
        return count

    def conclude(self) -> None:
        devices, total = self.spec.get("devices"), self._total
        self.conclude_with(total, "Total img/sec")
        if not (devices and self._paces):
            return
        rate = devices * self._windows / self._paces
        plain_mean = devices * self._rates / self._windows
        if total is None:
            self.throughput(rate)
        # The total is a plain mean of rates. It can be put right if all of them are in the log.
        elif math.isclose(plain_mean, total, rel_tol=AGREEMENT) and rate < total * (1 - AGREEMENT):
            self.throughput(rate)
            self.notes.append(
                f"The log's total, {total:g}, is a plain mean of uneven rates. "
                "This is total work over total time."
            )
