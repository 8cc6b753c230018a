"""Where a series of blocks becomes steady, and whether it stays so."""

import math

import numpy as np

from trainmark.timing.intervals import FEWEST_BATCHES, Series, batch_margin

# A smaller change between the first and the last third is not worth calling a drift.
SMALLEST_DRIFT = 0.04


def warmup_blocks(work: Series, seconds: Series) -> int:
    """The cut, within the first half, that leaves the smallest standard error (MSER)."""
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
    # MSER alone would cut up to a lone stall, and stalls are real cost. So a cut must remove
    # mostly blocks that are unlike the later ones, on the same side.
    low, high = np.quantile(pace[half:], [0.1, 0.9]) * [0.995, 1.005]
    unlike = np.maximum(np.cumsum(pace[:half] > high), np.cumsum(pace[:half] < low))
    errors[1:][2 * unlike < np.arange(1, half + 1)] = np.inf
    # A slow start fades into the noise before it is over, so go on past where it was last seen.
    return min(2 * int(np.argmin(errors)), half)


def drift(work: Series, seconds: Series) -> float:
    """The rate's change from the first third to the last, or 0 where noise explains it."""
    third = len(work) // 3
    if third < FEWEST_BATCHES:
        return 0.0
    parts = [(work[:third], seconds[:third]), (work[-third:], seconds[-third:])]
    first, last = (part_work.sum() / part_seconds.sum() for part_work, part_seconds in parts)
    noise = math.hypot(*(batch_margin(*part, FEWEST_BATCHES) for part in parts))
    return (
        float(last / first - 1) if abs(math.log(last / first)) > max(noise, SMALLEST_DRIFT) else 0.0
    )
