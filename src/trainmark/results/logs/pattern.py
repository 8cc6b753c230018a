"""A format of the user's own: each line that matches is one window of equal work."""

import re

import numpy as np

from trainmark.results.logs.batches import LONGEST_LINE
from trainmark.results.logs.windows import WindowedRun


class UserPattern(WindowedRun):
    marks = ("",)
    unit = "samples"

    def __init__(self, pattern: re.Pattern[str]) -> None:
        super().__init__()
        self._pattern = pattern
        self._rates: list[float] = []  # the first two
        self.spec["pattern"] = pattern.pattern

    def find_rows(self, text: str, start: int, end: int) -> list[str]:
        lines = (line[-LONGEST_LINE:] for line in text[start:end].split("\n") if line)
        group = self._pattern.groupindex.get("rate", 1)
        return [
            rate for found in map(self._pattern.search, lines) if found and (rate := found[group])
        ]

    def rows(self, rows: list[str]) -> int:
        rates = np.fromiter(map(self._number, rows), float)
        self._rates = [*self._rates, *rates[:2].tolist()][:2]
        self.add_rates(np.ones(len(rates)), rates, None)
        return len(rows)

    def _number(self, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            self.fail("invalid", f"--pattern captured {text[:40]!r}, which is not a plain number.")
            return np.nan

    def conclude(self) -> None:
        self.amounts_unknown()
        self.steps_unknown()
        if len(self._rates) == 1:
            self.throughput(self._rates[0])
            self.notes.append("One line matched, so its rate is taken as the run's total.")
        else:
            self.notes.append(f"Measured over {self.windows:,} window(s) after the first.")
            super().conclude()
