"""The meter: blocks of (work, seconds, phase) in; warm-up, rate and interval out."""

import math
from dataclasses import dataclass

import numpy as np

from trainmark.timing.intervals import (
    FEWEST_BATCHES,
    MIN_BLOCKS,
    Series,
    batch_margin,
    within_run_margin,
)

# A smaller change of the rate is not worth calling a drift.
SMALLEST_DRIFT = 0.04
# A sudden change is looked for at every block, so it must stand further out of the noise.
SUDDEN_NOISE_FACTOR = 2.0

# A block's phase. Blocks in `settling` are measured unless the meter finds them to be warm-up.
COMPILE, WARMUP, SETTLING, MEASURE = "compile", "warmup", "settling", "measure"


def warmup_blocks(work: Series, seconds: Series) -> int:
    """Of a slow start: the cut in the first half that leaves the least standard error (MSER)."""
    half = len(work) // 2
    if half < 2:
        return 0

    def from_each_cut(values: Series) -> Series:
        return np.cumsum(values[::-1])[::-1][: half + 1]

    pace = seconds / work
    centred = seconds - work * np.median(pace)
    shift = from_each_cut(centred) / from_each_cut(work)
    squares = (
        from_each_cut(centred**2)
        - 2 * shift * from_each_cut(centred * work)
        + shift**2 * from_each_cut(work**2)
    )
    errors = squares / from_each_cut(work) ** 2
    # MSER alone would cut up to a lone stall, which is real cost, or cut the fast start of a run
    # that slows down. So a cut must remove mostly blocks that are slower than the later ones.
    low, high = np.quantile(pace[half:], [0.1, 0.9]) * [0.995, 1.005]
    errors[1:][2 * np.cumsum(pace[:half] > high) < np.arange(1, half + 1)] = np.inf
    # A slow start fades into the noise before it is over, so go on past where it was last seen,
    cut = min(2 * int(np.argmin(errors)), half)
    # but not into a stretch that is faster than the rest.
    lost = np.cumsum(np.r_[0, seconds[:cut] - work[:cut] * seconds[cut:].sum() / work[cut:].sum()])
    slow = int(np.argmax(lost))
    return slow if lost[-1] <= 0 or seconds[slow:cut].sum() < low * work[slow:cut].sum() else cut


def drift(work: Series, seconds: Series) -> float:
    """The rate's change, gradual or sudden, or 0 where noise explains it."""
    third = len(work) // 3
    if third < FEWEST_BATCHES:
        return 0.0
    return _change(work, seconds, third, len(work) - third) or _sudden_change(work, seconds)


def _sudden_change(work: Series, seconds: Series) -> float:
    """One that falls inside the first or the last third would pass for that third's noise."""
    behind = np.abs(np.cumsum(seconds - work * (seconds.sum() / work.sum())))  # CUSUM
    at = int(np.argmax(behind)) + 1
    moves_the_rate = behind.max() > SMALLEST_DRIFT / 2 * seconds.sum()
    if not moves_the_rate or min(at, len(work) - at) < FEWEST_BATCHES:
        return 0.0
    before, after = map(np.median, np.split(seconds / work, [at]))
    if abs(math.log(before / after)) <= SMALLEST_DRIFT:  # only stalls, with the same pace between
        return 0.0
    return _change(work, seconds, at, at, SUDDEN_NOISE_FACTOR)


def _change(work: Series, seconds: Series, until: int, since: int, noises: float = 1.0) -> float:
    """From the blocks before `until` to those from `since` on."""
    parts = [(work[:until], seconds[:until]), (work[since:], seconds[since:])]
    first, last = (part_work.sum() / part_seconds.sum() for part_work, part_seconds in parts)
    noise = noises * math.hypot(*(batch_margin(*part, FEWEST_BATCHES) for part in parts))
    return (
        float(last / first - 1) if abs(math.log(last / first)) > max(noise, SMALLEST_DRIFT) else 0.0
    )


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
