"""Show that several frameworks train the same network."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.analysis.agreement import Agreement, bounds_for, judge
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import REFUSED, Event
from trainmark.core.specs.verify import VerifySpec
from trainmark.launch.link import Listener, run_agent
from trainmark.results.process import Process
from trainmark.workflows.measure import check_before_launch


@dataclass(frozen=True)
class Verification:
    model: str
    agrees: bool
    bounds: dict[str, float]
    frameworks: list[Agreement]  # the first is the reference


def verify(frameworks: Sequence[str], options: Mapping[str, Any], show: Listener) -> Verification:
    if len(set(frameworks)) < 2:
        raise UsageError("--frameworks needs at least two different ones, as in torch,jax.")
    with tempfile.TemporaryDirectory(prefix="trainmark-verify-") as exchange:
        common = {**options, "precision": "fp32", "exchange": exchange}
        specs = [
            VerifySpec.from_options(common | {"framework": framework, "reference": index == 0})
            for index, framework in enumerate(frameworks)
        ]
        check_before_launch(specs[0])
        parts = [_take_part(spec, show) for spec in specs]
    bounds = bounds_for(parts[1][1])
    found = [judge(name, *part, bounds) for name, part in zip(frameworks, parts, strict=True)]
    agrees = not any(each.first_difference for each in found)
    return Verification(specs[0].model, agrees, bounds, found)


def _take_part(spec: VerifySpec, show: Listener) -> tuple[str, list[Event]]:
    """The framework's version, and its comparisons."""
    events: list[Event] = []

    def listen(event: Event) -> None:
        events.append(event)
        show(event)

    run_agent(spec, 0, listen)
    if failure := Process(events).failure:
        status, message = failure
        raise UsageError(message) if status == REFUSED else RunError(f"{spec.framework}: {message}")
    software = {key: value for event in events for key, value in event.get("software", {}).items()}
    comparisons = [event for event in events if event["event"] == "comparison"]
    return software["framework_version"], comparisons
