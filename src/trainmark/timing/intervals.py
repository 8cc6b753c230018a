"""95% intervals for a ratio of totals, from correlated blocks or from separate processes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.float64]

MIN_BLOCKS = 10
# Batches shorter than this many autocorrelation times are not independent.
BATCH_CORRELATION_TIMES = 6
FEWEST_BATCHES, MOST_BATCHES = 4, 20


def t_95(degrees: int) -> float:
    """Student's two-sided 95% point (Abramowitz and Stegun 26.7.5); workers have no SciPy."""
    if degrees <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[degrees - 1]
    return float(np.polyval([1.58953, 2.55585, 2.82250, 2.37227, 1.959964], 1 / degrees))


def group(values: Series, count: int) -> Series:
    """Totals of `count` contiguous groups of nearly equal length."""
    return np.add.reduceat(values, np.arange(count) * len(values) // count)


def batch_margin(work: Series, seconds: Series, batches: int) -> float:
    """The relative half-width of total seconds over total work, from batch means."""
    residuals = group(seconds - work * (seconds.sum() / work.sum()), batches)
    error = math.sqrt(batches) * residuals.std(ddof=1) / seconds.sum()
    return float(t_95(batches - 1) * error)


def correlation_time(work: Series, seconds: Series) -> float:
    """How many blocks carry the information of one independent block; errs on the long side."""
    longest = 1.0
    # Jitter hides slow wander from neighbouring blocks, so look at coarser scales too.
    for size in (1, 4, 16):
        count = len(work) // size
        if size > 1 and count < 2 * MOST_BATCHES:
            break
        residuals = group(seconds - work * (seconds.sum() / work.sum()), count)
        spread = float(residuals @ residuals)
        if spread <= (1e-9 * seconds.mean()) ** 2 * count:
            break
        lag_one = float(residuals[1:] @ residuals[:-1]) / spread
        if size > 1 and lag_one < 2 / math.sqrt(count):
            continue
        # The estimate's small-sample bias, and its standard error.
        lag_one += (1 + 3 * lag_one) / count + math.sqrt((1 - lag_one**2) / count)
        lag_one = min(max(lag_one, 0.0), 0.99)
        longest = max(longest, size * (1 + lag_one) / (1 - lag_one))
    return longest


def within_run_margin(work: Series, seconds: Series) -> tuple[float, int]:
    """The relative half-width, and how many independent batches the blocks can fill."""
    correlated = correlation_time(work, seconds)
    independent = int(len(work) / (BATCH_CORRELATION_TIMES * correlated))
    batches = min(max(independent, FEWEST_BATCHES), MOST_BATCHES)
    # Neighbouring batches share some of their noise, which makes them look too alike.
    shared = min(correlated * batches / len(work), 4.0)
    return batch_margin(work, seconds, batches) * math.sqrt(1 + shared), independent


def between_runs_factor(values: Sequence[float]) -> float:
    """The interval is the mean divided and multiplied by this: a t interval on the logs."""
    logs = np.log(values)
    return math.exp(t_95(len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs)))
