"""The points at which the level of a series changed, and a run against the best such level."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.stats.estimates import Estimate, Sample
from trainmark.timing.intervals import Series

SHORTEST_LEVEL = 3  # runs
SMALLEST_CHANGE = 0.01

MIN_RUNS, MAX_RUNS = 5, 1000
_SPIKE_ALPHA = 0.001
_DIP_RUNS, _DIP_SHARE = 50, 0.75  # how far back a dip counts, and how much of the new one's depth
# Of a gate's error rate, the share for a lasting shift. The run on its own has the rest.
SHIFT_SHARE = 0.2
_RECOVERY_LOG_ODDS = 2.0


def change_points(values: Sequence[float]) -> list[int]:
    """The index of the first value of each new level. A lone outlier is not a level.

    The time grows with the square of the count, so give it a few thousand values at most.
    """
    series = np.asarray(values, float)
    if len(series) < 2 * SHORTEST_LEVEL or not np.ptp(series):
        return []
    series = np.log(series) if series.min() > 0 else series / np.abs(series).max()
    series = _without_spikes(series - series.mean())
    variance = _step_noise(series) ** 2
    points = _best_partition(series, variance)
    # Noise that wanders looks like changes, so ask for more until what is left agrees.
    while points and (left := _long_run_variance(residuals(series, points))) > 1.1 * variance:
        variance = left
        points = _best_partition(series, variance)
    return _without_small_changes(series, points)


def residuals(series: Series, points: list[int]) -> Series:
    return np.concatenate([level - level.mean() for level in np.split(series, points)])


def _step_noise(series: Series) -> float:
    """The standard deviation that neighbours show, which a few changes hardly touch."""
    steps = np.abs(np.diff(series))
    return math.sqrt(np.mean(np.minimum(steps, 4 * np.median(steps)) ** 2) / 2)


def from_neighbours(series: Series) -> tuple[Series, float]:
    """How far each of 5 or more values lies from those around it, and how far is usual."""
    windows = np.lib.stride_tricks.sliding_window_view(series, 5)
    return series - np.pad(np.median(windows, axis=1), 2, "edge"), _step_noise(series)


def _without_spikes(series: Series) -> Series:
    gaps, noise = from_neighbours(series)
    return np.asarray(series - gaps + np.clip(gaps, -3 * noise, 3 * noise))


def _long_run_variance(left: Series, most_correlation: float = 0.9) -> float:
    if not (total := float(left @ left)):
        return 0.0
    lag_one = min(max(float(left[1:] @ left[:-1]) / total, 0.0), most_correlation)
    return total / len(left) * (1 + lag_one) / (1 - lag_one)


def _best_partition(series: Series, variance: float, shortest: int = SHORTEST_LEVEL) -> list[int]:
    """The least squared error, with a penalty on each level (Jackson et al., 2005).

    ruptures does the same, but importing it takes longer than a whole `check` may.
    """
    # Chosen by simulation: about one steady series in a hundred shows a change.
    penalty = (3 * math.log(len(series)) + 2) * (1 + 12 / len(series)) * max(variance, 1e-8)
    sums, places = np.append(0.0, np.cumsum(series)), np.arange(len(series) + 1.0)
    cost, before = np.append(0.0, np.full(len(series), np.inf)), [0] * len(sums)
    for end in range(shortest, len(sums)):
        starts = slice(end - shortest + 1)
        costs = cost[starts] - (sums[end] - sums[starts]) ** 2 / (end - places[starts])
        before[end] = int(costs.argmin())
        cost[end] = costs[before[end]] + penalty
    points, at = [], len(series)
    while at := before[at]:
        points.append(at)
    return points[::-1]


def _without_small_changes(series: Series, points: list[int]) -> list[int]:
    sums = np.append(0.0, np.cumsum(series))
    while points:
        spans = itertools.pairwise([0, *points, len(series)])
        changes = np.abs(np.diff([(sums[end] - sums[at]) / (end - at) for at, end in spans]))
        if changes.min() >= SMALLEST_CHANGE:
            break
        del points[int(changes.argmin())]
    return points


class Prediction(NamedTuple):
    change: Estimate  # the log of the ratio to the reference
    reference: range  # the runs of the best level
    level: float
    averaged: int  # how many runs are the evidence: the new one, or all of a worse level
    irreducible: Estimate  # the part of the error that no number of repeats removes


def would_have_failed(earlier: Sequence[Sample], sign: int, floor: float) -> list[bool]:
    """Lone slow runs that nobody judged, which would widen the interval until it shows nothing."""
    if len(earlier) < MIN_RUNS:
        return [False] * len(earlier)
    gaps, noise = from_neighbours(np.log([sample.centre for sample in earlier]))
    margin = Estimate(0, noise, len(earlier) - 1).margin(_SPIKE_ALPHA)
    return list(sign * gaps + margin < floor)


def recurring_dips(gains: Series, is_outlier: Sequence[bool], floor: float) -> int:
    """How often outliers fell as far and as long as the latest runs, and recovered. 0 unless twice.

    `gains` are logs against the reference, with more being better.
    """
    recent = range(len(gains))[-_DIP_RUNS:]
    stretches = itertools.groupby(recent, lambda at: gains[at] < floor)
    dips = [list(runs) for is_slow, runs in stretches if is_slow]
    if gains[-1] >= floor:
        return 0
    count = sum(
        len(dips[-1]) <= len(dip) < SHORTEST_LEVEL
        and any(is_outlier[at] and gains[at] <= _DIP_SHARE * gains[-1] for at in dip)
        for dip in dips[:-1]
    )
    return count if count > 1 else 0


def predict(new: Sample, earlier: Sequence[Sample], sign: int, floor: float | None) -> Prediction:
    """Against the best level that the history held, so that small slowdowns add up.

    `sign` is 1 where higher is better. A change is too much where `sign` times it is below `floor`.
    Without a floor the new run stands alone, and `find_shift` looks for a lasting change.
    """
    centres = [sample.centre for sample in earlier]
    logs, points = np.log(centres), change_points(centres)
    levels = [range(*span) for span in itertools.pairwise([0, *points, len(logs)])]
    means = {level: float(logs[level.start : level.stop].mean()) for level in levels}
    # A gain must last to count, or a lucky period would. The first level is no gain.
    lasting = [levels[0], *(each for each in levels if len(each) >= MIN_RUNS)]
    best = max(lasting, key=lambda each: sign * means[each])
    left, degrees = residuals(logs, points), len(logs) - len(levels)
    between_runs = float(left @ left) / degrees
    own, level = math.log(new.centre), math.exp(means[best])
    of_level = between_runs / len(best)
    of_run, of_day = _variances(new, earlier, between_runs)
    alone = Estimate(own - means[best], math.sqrt(of_run + of_level), degrees)
    irreducible = math.sqrt(of_day + of_level)

    last = levels[-1]
    if floor is not None and last != best and sign * (own - (means[best] + means[last]) / 2) < 0:
        # It has not recovered, so the runs since the last change speak for it too.
        shift = (means[last] * len(last) + own) / (len(last) + 1) - means[best]
        error = math.sqrt(between_runs * (1 / (len(last) + 1) + 1 / len(best)))
        if max(sign * shift, sign * alone.value - alone.error) < floor and (
            (sign * shift - floor) * alone.error < (sign * alone.value - floor) * error
        ):
            least = Estimate(0, irreducible * error / alone.error, degrees)
            return Prediction(Estimate(shift, error, degrees), best, level, len(last) + 1, least)
    return Prediction(alone, best, level, 1, Estimate(0, irreducible, degrees))


def _variances(new: Sample, earlier: Sequence[Sample], between_runs: float) -> tuple[float, float]:
    """Of the new run, and of its day, which more processes than usual never average out."""
    from scipy.special import chdtri

    repeated = [sample for sample in (*earlier, new) if sample.count > 1]
    if not (degrees := sum(sample.count - 1 for sample in repeated)):
        return between_runs, 0.0
    squares = sum(sample.log_variance * (sample.count - 1) for sample in repeated)
    usual = sum(1 / sample.count for sample in earlier) / len(earlier)
    share = 1 / new.count - usual
    # What is taken off is a low estimate, so that chance cannot make the gate too sure.
    weight = degrees if share > 0 else float(chdtri(degrees, 0.05))
    own = max(squares / degrees, new.log_variance) / new.count
    of_day = max(between_runs - usual * squares / degrees, 0.0)
    return max(between_runs + share * squares / weight, own), of_day


class Shift(NamedTuple):
    gain: Estimate  # of the latest runs over the reference before them
    start: int
    reference: list[int]
    candidates: int  # the starts that were tried, over which an error rate must be shared
    may_have_ended: bool


def find_shift(gains: Series, reference: Sequence[int]) -> Shift | None:
    """The stretch of two or more latest runs that lies furthest below the reference runs.

    `gains` are logs, with more being better. None if the very latest have clearly recovered.
    """
    points, series = change_points(np.exp(gains).tolist()), _without_spikes(gains)
    starts = np.arange(max([reference[SHORTEST_LEVEL - 1] + 1, *points]), len(series) - 1)
    if not len(starts):
        return None
    start = _likeliest_start(series, reference, starts)
    before, latest = [at for at in reference if at < start], series[start:]
    points = sorted({*points, start})
    degrees = len(series) - len(points) - 1
    # A steady decline correlates what is left too, and must not pass for noise that wanders.
    variance = _long_run_variance(residuals(series, points), 0.5) * len(series) / degrees
    gap = float(latest.mean() - series[before].mean())
    # The log odds, times the variance, that some last runs are back at the reference's level.
    recovery = -gap * float(np.cumsum(gains[start:][::-1] - latest.mean() + gap / 2).max())
    if gap >= 0 or recovery > _RECOVERY_LOG_ODDS * variance:
        return None
    error = math.sqrt(variance * (1 / len(latest) + 1 / len(before)))
    return Shift(Estimate(gap, error, degrees), start, before, len(series) - 2, recovery > 0)


def date_slowdown(gains: Series, reference: Sequence[int], gap: float) -> int:
    """The index at which a slowdown of this size began, which may be the very last."""
    points = _best_partition(gains, _step_noise(gains) ** 2, shortest=1)
    middle = gains[list(reference)].mean() + gap / 2
    # An earlier slowdown that ended is not this one.
    spans = itertools.pairwise([0, *points, len(gains)])
    good = [at for at, end in spans if gains[at:end].mean() > middle]
    return _likeliest_start(gains, reference, np.arange(max([reference[0] + 1, *good]), len(gains)))


def _likeliest_start(series: Series, reference: Sequence[int], starts: NDArray[np.int_]) -> int:
    """The one with the lowest t statistic of all that follows, against the reference before it."""
    before, after = np.searchsorted(reference, starts), len(series) - starts
    levels = np.cumsum(series[list(reference)])[before - 1] / before
    gaps = np.cumsum(series[::-1])[after - 1] / after - levels
    return int(starts[np.argmin(gaps / np.sqrt(1 / before + 1 / after))])
