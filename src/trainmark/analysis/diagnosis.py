"""Where a run's time went, what to change, and whether to trust it."""

import dataclasses

from trainmark.core.events import Event
from trainmark.core.result import Result


def diagnosed(result: Result, events: list[Event]) -> Result:
    """With its `diagnosis` filled in."""
    time = dict.fromkeys(("input_wait", "copy", "compute", "exposed_communication", "checkpoints"))
    time |= {name: result.value(name) for name in ("input_wait", "exposed_communication")}
    found = {"time": time, "advice": None, "doubts": [], "controls": [], "operators": []}
    return dataclasses.replace(result, diagnosis=found)
