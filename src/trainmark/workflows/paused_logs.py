"""A watched program's own clock runs on during a pause, so some of its figures include it."""

import statistics

from trainmark.core.events import Event

_TOLERANCE = 0.05


def without_pauses(events: list[Event], count: int) -> list[Event]:
    """The events read from its output, less the times and rates that `count` pauses touched.

    Output may be buffered, so the order of arrival cannot tell which window held a pause. It is
    the slowest; and if the others then disagree, as running averages would, there is no rate.
    """
    timed = [e for e in events if e["event"] == "block" and e["phase"] != "warmup" and e["work"]]
    stated = [e for e in events if _is_timing(e)]
    if not (count and (timed or stated)):
        return events
    kept = sorted(timed, key=_pace)[:-count]
    if kept:
        mean = sum(e["seconds"] for e in kept) / sum(e["work"] for e in kept)
        kept = kept if mean <= statistics.median(map(_pace, kept)) * (1 + _TOLERANCE) else []
    dropped = {id(e) for e in timed + stated} - {id(e) for e in kept}
    text = (
        f"The program's clock ran on while it was paused, so its {count} slowest window(s) and "
        "its own totals are left out."
        if kept
        else "There is no rate: the program's clock ran on while it was paused."
    )
    return [e for e in events if id(e) not in dropped] + [{"event": "note", "text": text}]


def _pace(block: Event) -> float:
    return float(block["seconds"] / block["work"])


def _is_timing(event: Event) -> bool:
    is_figure = event["event"] == "metric" and event["value"] is not None
    return is_figure and (event["unit"] in ("s", "ms", "us") or event["unit"].endswith("/s"))
