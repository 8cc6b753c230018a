"""The learning rate at each step, worked out on the host so that no change recompiles."""

import bisect
import math
from collections.abc import Callable
from itertools import pairwise

from trainmark.core.errors import UsageError
from trainmark.spec.notation import Span, span_steps, whole_steps
from trainmark.spec.optimizer import ScheduleOptions

Schedule = Callable[[int], float]


def make_schedule(
    options: ScheduleOptions, base: float, steps_per_epoch: float, last_step: int
) -> Schedule:
    """A function of the count of steps already taken. `base` is the resolved rate."""
    final = options.lr_final
    if final > base:
        raise UsageError(f"--lr-final {final:g} is above the learning rate, {base:g}.")

    def steps(span: Span | None) -> int:
        return 0 if span is None else whole_steps(span_steps(span, steps_per_epoch))

    warmup, period = steps(options.lr_warmup), steps(options.lr_period) or last_step
    boundaries = [steps(span) for span in options.lr_boundaries]
    if any(after <= before for before, after in pairwise(boundaries)):
        raise UsageError(f"--lr-boundaries must increase, but they are the steps {boundaries}.")
    drops = [base * options.lr_factor ** (index + 1) for index in range(len(boundaries))]
    levels = [base, *(options.lr_values or drops)]

    def remaining(step: int) -> float:
        return min(max((period - step) / max(period - warmup, 1), 0.0), 1.0)

    shapes: dict[str, Schedule] = {
        "constant": lambda step: base,
        "piecewise": lambda step: levels[bisect.bisect_right(boundaries, step)],
        "exponential": lambda step: max(final, base * options.lr_factor ** (step // period)),
        "polynomial": lambda step: final + (base - final) * remaining(step) ** options.lr_power,
        "cosine": lambda step: (
            final + (base - final) * math.sin(math.pi / 2 * remaining(step)) ** 2
        ),
    }
    shape = shapes[options.schedule]
    first = 0 if options.lr_warmup_from_zero else 1
    return lambda step: shape(step) * (step + first) / warmup if step < warmup else shape(step)
