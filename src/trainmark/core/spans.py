"""Lengths of training, written as steps (`500`) or epochs (`2.5epochs`)."""

import math
import re

from trainmark.core.options import as_items

Span = int | str

_SPAN = re.compile(
    r"(?P<steps>\d{1,15})\s*(steps?)?|(?P<epochs>(\d{0,15}\.)?\d{1,25})\s*(epochs?|ep)", re.I
)


def parse_span(value: object) -> Span:
    match = _SPAN.fullmatch(str(value).strip())
    if not match or float(match["steps"] or match["epochs"]) == 0:
        raise ValueError(f"expected steps (500) or epochs (2.5epochs) above 0, not {value!r}.")
    return int(match["steps"]) if match["steps"] else f"{match['epochs']}epochs"


def parse_spans(value: object) -> tuple[Span, ...]:
    return tuple(parse_span(part) for item in as_items(value) for part in str(item).split(","))


def span_steps(span: Span, steps_per_epoch: float) -> float:
    """Not rounded, so that a period of one epoch does not drift over many."""
    if isinstance(span, int):
        return span
    return float(span.removesuffix("epochs")) * steps_per_epoch


def whole_steps(steps: float) -> int:
    """Round up, but not because of a float's last digit."""
    return max(1, math.ceil(round(steps, 6)))
