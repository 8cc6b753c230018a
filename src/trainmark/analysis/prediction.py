"""How a run stands to the history of its like."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainmark.analysis.evidence import Estimate, Sample
from trainmark.analysis.history import change_points, residuals

FEWEST_RUNS, MOST_RUNS = 5, 1000


class Prediction(NamedTuple):
    change: Estimate  # the log of the ratio to the reference
    reference: range  # the runs of the best level
    level: float
    shifted_at: int | None  # where a worse level began, if that and not one run is the evidence


def predict(new: Sample, earlier: Sequence[Sample], sign: int, floor: float) -> Prediction:
    """Against the best level that the history held, so that small losses add up.

    `sign` is 1 where higher is better. A change is too much where `sign` times it is below `floor`.
    """
    centres = [sample.centre for sample in earlier]
    logs, points = np.log(centres), change_points(centres)
    levels = [range(*span) for span in itertools.pairwise([0, *points, len(logs)])]
    if all(len(level) < FEWEST_RUNS for level in levels):
        levels, points = [range(len(logs))], []
    means = {level: float(logs[level.start : level.stop].mean()) for level in levels}
    best = max((each for each in levels if len(each) >= FEWEST_RUNS), key=lambda e: sign * means[e])
    left, degrees = residuals(logs, points), len(logs) - len(levels)
    between_runs = float(left @ left) / degrees
    own, level = math.log(new.centre), math.exp(means[best])
    error = math.sqrt(_variance_of(new, earlier, between_runs) + between_runs / len(best))
    alone = Estimate(own - means[best], error, degrees)

    last = levels[-1]
    if last != best and sign * (own - (means[best] + means[last]) / 2) < 0:
        # It has not recovered, so the runs since the last change speak for it too.
        shift = (means[last] * len(last) + own) / (len(last) + 1) - means[best]
        error = math.sqrt(between_runs * (1 / (len(last) + 1) + 1 / len(best)))
        if max(sign * shift, sign * alone.value - alone.error) < floor and (
            (sign * shift - floor) * alone.error < (sign * alone.value - floor) * error
        ):
            return Prediction(Estimate(shift, error, degrees), best, level, last.start)
    return Prediction(alone, best, level, None)


def _variance_of(new: Sample, earlier: Sequence[Sample], between_runs: float) -> float:
    """More processes than usual average out their own noise, but never that of the day."""
    from scipy.special import chdtri

    repeated = [sample for sample in (*earlier, new) if sample.count > 1]
    if not (degrees := sum(sample.count - 1 for sample in repeated)):
        return between_runs
    squares = sum(sample.log_variance * (sample.count - 1) for sample in repeated)
    share = 1 / new.count - sum(1 / sample.count for sample in earlier) / len(earlier)
    # What is taken off is a low estimate, so that chance cannot make the gate too sure.
    weight = degrees if share > 0 else float(chdtri(degrees, 0.05))
    own = max(squares / degrees, new.log_variance) / new.count
    return max(between_runs + share * squares / weight, own)
