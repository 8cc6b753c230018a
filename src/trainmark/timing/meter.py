"""The meter: blocks of (work, seconds, phase) in; warm-up, rate and interval out."""

from dataclasses import dataclass

import numpy as np

from trainmark.timing.intervals import MIN_BLOCKS, within_run_margin
from trainmark.timing.warmup import drift, warmup_blocks

# A block's phase. Blocks in `settling` are measured unless the meter finds them to be warm-up.
COMPILE, WARMUP, SETTLING, MEASURE = "compile", "warmup", "settling", "measure"


@dataclass(frozen=True)
class Reading:
    warmup_blocks: int  # leading blocks left out, compilation included
    work: float
    seconds: float
    margin: float | None  # the 95% half-width of seconds per work, relative; None if too few
    independent_batches: int
    drift: float  # the rate's relative change during the measurement; 0 when steady

    @property
    def rate(self) -> float:
        return self.work / self.seconds

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return self.rate / (1 + self.margin), self.rate * (1 + self.margin)


class Meter:
    def __init__(self) -> None:
        self._work: list[float] = []
        self._seconds: list[float] = []
        self._left_out = 0
        self._settling = False

    def add(self, work: float, seconds: float, phase: str = SETTLING) -> None:
        self._work.append(work)
        self._seconds.append(seconds)
        self._settling = phase == SETTLING
        if phase in (COMPILE, WARMUP):
            self._left_out = len(self._work)

    def read(self, warmup: int | None = None) -> Reading | None:
        """Total work over total time after warm-up, whose length in blocks may be given."""
        work, seconds = np.array(self._work, float), np.array(self._seconds, float)
        if warmup is None:
            warmup = self._left_out
            if self._settling:
                warmup += warmup_blocks(work[warmup:], seconds[warmup:])
        work, seconds = work[warmup:], seconds[warmup:]
        if not len(work):
            return None
        margin, batches = (None, 0) if len(work) < MIN_BLOCKS else within_run_margin(work, seconds)
        total_work, total_seconds = float(work.sum()), float(seconds.sum())
        return Reading(warmup, total_work, total_seconds, margin, batches, drift(work, seconds))
