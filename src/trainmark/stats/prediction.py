"""How a run stands to the history of its like."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainmark.stats.change_points import change_points, from_neighbours, residuals
from trainmark.stats.estimates import Estimate, Sample

FEWEST_RUNS, MOST_RUNS = 5, 1000
_SPIKE_RATE = 0.001


class Prediction(NamedTuple):
    change: Estimate  # the log of the ratio to the reference
    reference: range  # the runs of the best level
    level: float
    shifted_at: int | None  # where a worse level began, if that and not one run is the evidence
    firm: Estimate  # the part of the error that no number of repeats removes


def would_have_failed(earlier: Sequence[Sample], sign: int, floor: float) -> list[bool]:
    """Lone slow runs that nobody judged, which would widen the interval until it shows nothing."""
    if len(earlier) < FEWEST_RUNS:
        return [False] * len(earlier)
    gaps, noise = from_neighbours(np.log([sample.centre for sample in earlier]))
    reach = Estimate(0, noise, len(earlier) - 1).reach(_SPIKE_RATE)
    return list(sign * gaps + reach < floor)


def predict(new: Sample, earlier: Sequence[Sample], sign: int, floor: float) -> Prediction:
    """Against the best level that the history held, so that small losses add up.

    `sign` is 1 where higher is better. A change is too much where `sign` times it is below `floor`.
    """
    centres = [sample.centre for sample in earlier]
    logs, points = np.log(centres), change_points(centres)
    levels = [range(*span) for span in itertools.pairwise([0, *points, len(logs)])]
    means = {level: float(logs[level.start : level.stop].mean()) for level in levels}
    # A gain must last to count, or a lucky spell would. The first level is no gain.
    lasting = [levels[0], *(each for each in levels if len(each) >= FEWEST_RUNS)]
    best = max(lasting, key=lambda each: sign * means[each])
    left, degrees = residuals(logs, points), len(logs) - len(levels)
    between_runs = float(left @ left) / degrees
    own, level = math.log(new.centre), math.exp(means[best])
    of_level = between_runs / len(best)
    of_run, of_day = _variances(new, earlier, between_runs)
    alone = Estimate(own - means[best], math.sqrt(of_run + of_level), degrees)
    firm = math.sqrt(of_day + of_level)

    last = levels[-1]
    if last != best and sign * (own - (means[best] + means[last]) / 2) < 0:
        # It has not recovered, so the runs since the last change speak for it too.
        shift = (means[last] * len(last) + own) / (len(last) + 1) - means[best]
        error = math.sqrt(between_runs * (1 / (len(last) + 1) + 1 / len(best)))
        if max(sign * shift, sign * alone.value - alone.error) < floor and (
            (sign * shift - floor) * alone.error < (sign * alone.value - floor) * error
        ):
            least = Estimate(0, firm * error / alone.error, degrees)
            return Prediction(Estimate(shift, error, degrees), best, level, last.start, least)
    return Prediction(alone, best, level, None, Estimate(0, firm, degrees))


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
