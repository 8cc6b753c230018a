"""Where a series of blocks becomes steady, and whether it stays so."""

import math

import numpy as np

from trainmark.timing.intervals import FEWEST_BATCHES, Series, batch_margin

# A smaller change of the rate is not worth calling a drift.
SMALLEST_DRIFT = 0.04
# A sudden change is looked for at every block, so it must stand further out of the noise.
SUDDEN_NOISE_FACTOR = 2.0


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
