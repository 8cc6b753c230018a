"""Where a run's time went, what to change, and whether to trust it."""

import dataclasses
from typing import Any

from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.diagnosis.advice import advice_for
from trainmark.diagnosis.doubts import doubts_about
from trainmark.diagnosis.time_breakdown import loader_cores, measured_parts, time_shares


def diagnosed(result: Result, events: list[Event]) -> Result:
    """With its `diagnosis` filled in."""
    parts = measured_parts(events)
    doubts = [doubt._asdict() for doubt in dict.fromkeys(doubts_about(result, parts))]
    spent = {"time": time_shares(result, parts), "loader_cores": loader_cores(parts)}
    peaks = [event["peak"] for event in events if event["event"] == "peak"]
    found: dict[str, Any] = spent | {"peak": peaks[0] if peaks else None}
    return revised(result, **found, advice=None, doubts=doubts, controls=[], operators=[])


def revised(result: Result, **found: Any) -> Result:
    """With these keys of its diagnosis replaced, and the advice and the notes to match."""
    earlier = findings_of(result)
    result = dataclasses.replace(result, diagnosis=result.diagnosis | found)
    result.diagnosis["advice"] = advice_for(result)
    findings = findings_of(result)
    others = [note for note in result.notes if note not in earlier + findings]
    return dataclasses.replace(result, notes=others + findings)


def findings_of(result: Result) -> list[str]:
    """The notes that repeat its diagnosis."""
    doubts = [doubt["text"] for doubt in result.diagnosis.get("doubts", [])]
    return [*doubts, *filter(None, [result.diagnosis.get("advice")])]
