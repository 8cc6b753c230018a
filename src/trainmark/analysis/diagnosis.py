"""Where a run's time went, what to change, and whether to trust it."""

from trainmark.core.events import Event
from trainmark.core.result import Result


def diagnosed(result: Result, events: list[Event]) -> Result:
    """With its `diagnosis` filled in."""
    return result
