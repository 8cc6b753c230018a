"""The points at which the level of a series changed."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from trainmark.timing.intervals import Series

SHORTEST_LEVEL = 3  # runs
SMALLEST_CHANGE = 0.01


def change_points(values: Sequence[float]) -> list[int]:
    """The index of the first value of each new level. A lone outlier is not a level.

    The time grows with the square of the count, so give it a few thousand values at most.
    """
    series = np.asarray(values, float)
    if len(series) < 2 * SHORTEST_LEVEL or not np.ptp(series):
        return []
    series = np.log(series) if series.min() > 0 else series / np.abs(series).max()
    series = _without_spikes(series - series.mean())
    # Chosen by simulation: about one steady series in a hundred shows a change.
    price = (3 * math.log(len(series)) + 2) * (1 + 12 / len(series))
    variance = max(_step_noise(series) ** 2, 1e-8)
    points = _best_partition(series, price * variance)
    # Noise that wanders looks like changes, so ask for more until what is left agrees.
    while points and (left := _long_run_variance(residuals(series, points))) > 1.1 * variance:
        variance = left
        points = _best_partition(series, price * variance)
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


def _long_run_variance(left: Series) -> float:
    if not (total := float(left @ left)):
        return 0.0
    lag_one = min(max(float(left[1:] @ left[:-1]) / total, 0.0), 0.9)
    return total / len(left) * (1 + lag_one) / (1 - lag_one)


def _best_partition(series: Series, price: float) -> list[int]:
    """The least squared error, with a price on each level (Jackson et al., 2005).

    ruptures does the same, but importing it takes longer than a whole `check` may.
    """
    sums, places = np.append(0.0, np.cumsum(series)), np.arange(len(series) + 1.0)
    cost, before = np.append(0.0, np.full(len(series), np.inf)), [0] * len(sums)
    for end in range(SHORTEST_LEVEL, len(sums)):
        starts = slice(end - SHORTEST_LEVEL + 1)
        costs = cost[starts] - (sums[end] - sums[starts]) ** 2 / (end - places[starts])
        before[end] = int(costs.argmin())
        cost[end] = costs[before[end]] + price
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
