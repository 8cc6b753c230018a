"""Show that several frameworks train the same network."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import LayerErrors, Listener, of_type
from trainmark.frameworks.support import lacks
from trainmark.results.finalize import merged_facts
from trainmark.runner import check_before_launch
from trainmark.runner.target_probe import worker_events
from trainmark.spec.train import VerifySpec

DEFAULT_FRAMEWORKS = ("torch", "jax", "tensorflow")

# In the order in which an error appears. Rounding flips a few ReLUs and maxima, which moves
# gradients far more than outputs.
FP32_BOUNDS = {"output": 1e-3, "loss": 1e-4, "statistic": 1e-3, "gradient": 5e-2, "weight": 5e-2}
# Each batch norm in a long chain magnifies the rounding of those before it.
DEEP_FP32_BOUNDS = FP32_BOUNDS | {"output": 1e-2, "gradient": 0.25, "weight": 0.25}
DEEP_FROM_BATCH_NORMS = 50


def bounds_for(comparisons: Sequence[LayerErrors]) -> dict[str, float]:
    norms = sum(key.startswith("output/batch_norm") for key in comparisons[0].errors)
    return DEEP_FP32_BOUNDS if norms >= DEEP_FROM_BATCH_NORMS else FP32_BOUNDS


@dataclass(frozen=True)
class LayerMismatch:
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
    first_difference: LayerMismatch | None


def judge(
    framework: str, version: str, comparisons: Sequence[LayerErrors], bounds: Mapping[str, float]
) -> Agreement:
    worst: dict[str, float] = {}
    first = None
    for comparison in comparisons:
        for quantity, bound in bounds.items():
            for key, reported in comparison.errors.items():
                kind, _, name = key.partition("/")
                if kind != quantity:
                    continue
                error = math.inf if reported is None else reported
                worst[quantity] = max(worst.get(quantity, 0.0), error)
                if first is None and error > bound:
                    first = LayerMismatch(comparison.step, quantity, name, error, bound)
    return Agreement(framework, version, [each.loss for each in comparisons], worst, first)


@dataclass(frozen=True)
class Verification:
    model: str
    agrees: bool
    bounds: dict[str, float]
    frameworks: list[Agreement]  # the first is the reference


def verify(
    asked: Sequence[str] | None, options: Mapping[str, Any], listener: Listener
) -> Verification:
    frameworks = DEFAULT_FRAMEWORKS if asked is None else asked
    if len(set(frameworks)) < 2:
        raise UsageError("--frameworks needs at least two different ones, as in torch,jax.")
    with tempfile.TemporaryDirectory(prefix="trainmark-verify-") as exchange:
        common = {**options, "precision": "fp32", "optimizer": "momentum", "exchange": exchange}
        specs = [
            VerifySpec.from_options(common | {"framework": framework, "reference": index == 0})
            for index, framework in enumerate(frameworks)
        ]
        for spec in specs[:1] if asked is None else specs:
            check_before_launch(spec)
        parts = [_run_framework(spec, listener) for spec in specs[:2]]
        # Only a worker can build a user's graph, so its layers are known from the comparisons.
        layers = [key.partition("/")[2] for key in parts[1][1][0].errors]
        for spec in specs[2:]:
            if asked or not any(lacks(spec.framework, layer) for layer in layers):
                parts.append(_run_framework(spec, listener))
    bounds = bounds_for(parts[1][1])
    found = [judge(name, *part, bounds) for name, part in zip(frameworks, parts, strict=False)]
    agrees = not any(each.first_difference for each in found)
    return Verification(specs[0].model, agrees, bounds, found)


def _run_framework(spec: VerifySpec, listener: Listener) -> tuple[str, list[LayerErrors]]:
    """The framework's version, and its comparisons."""
    events = worker_events(spec, listener)
    return str(merged_facts(events).software.framework_version), of_type(LayerErrors, events)
