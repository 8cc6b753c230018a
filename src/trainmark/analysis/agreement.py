"""Whether frameworks trained the same network, from their relative errors against the first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainmark.core.events import Event

# In the order in which a fault shows itself. Rounding flips a few ReLUs and maxima, which moves
# gradients far more than outputs.
FP32_BOUNDS = {"output": 1e-3, "loss": 1e-4, "statistic": 1e-3, "gradient": 5e-2, "weight": 5e-2}
# Each batch norm in a long chain magnifies the rounding of those before it.
DEEP_FP32_BOUNDS = FP32_BOUNDS | {"output": 1e-2, "gradient": 0.25, "weight": 0.25}
DEEP_FROM_BATCH_NORMS = 50


def bounds_for(comparisons: Sequence[Event]) -> dict[str, float]:
    norms = sum(key.startswith("output/batch_norm") for key in comparisons[0]["errors"])
    return DEEP_FP32_BOUNDS if norms >= DEEP_FROM_BATCH_NORMS else FP32_BOUNDS


@dataclass(frozen=True)
class Difference:
    step: int
    quantity: str
    layer: str
    error: float
    bound: float


@dataclass(frozen=True)
class Agreement:
    framework: str
    version: str
    losses: list[float]
    worst: dict[str, float]  # the largest relative error of each quantity
    first_difference: Difference | None


def judge(
    framework: str, version: str, comparisons: Sequence[Event], bounds: Mapping[str, float]
) -> Agreement:
    worst: dict[str, float] = {}
    first = None
    for comparison in comparisons:
        for quantity, bound in bounds.items():
            for key, reported in comparison["errors"].items():
                kind, _, name = key.partition("/")
                if kind != quantity:
                    continue
                error = math.inf if reported is None else reported
                worst[quantity] = max(worst.get(quantity, 0.0), error)
                if first is None and error > bound:
                    first = Difference(comparison["step"], quantity, name, error, bound)
    return Agreement(framework, version, [each["loss"] for each in comparisons], worst, first)
