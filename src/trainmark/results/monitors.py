"""Summaries of the monitors' series, over a whole run and over each of its phases."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from trainmark.core.events import Event
from trainmark.results.phases import MEASURE, Span, phase_of_each

Summaries = dict[str, dict[str, Any]]  # by monitor

_SHORTEST_RATE = 0.2  # seconds; over less, a counter's own steps would decide the figure


class Row(NamedTuple):
    seconds: float
    phase: str | None
    mean: float
    peak: float | None
    sample: float | None


def summarise(processes: Iterable[tuple[list[Event], list[Span]]]) -> Summaries:
    """From each process's `series` events and phases. Repeats are pooled."""
    monitors: Summaries = {}
    rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for events, spans in processes:
        for event in events:
            monitor = monitors.setdefault(
                event["monitor"], {"missing_because": None, "channels": {}}
            )
            monitor["missing_because"] = monitor["missing_because"] or event["missing_because"]
            phases = phase_of_each(event["start"], event["end"], spans)
            for name, channel in event["channels"].items():
                _take(monitor["channels"].setdefault(name, {"unit": channel["unit"]}), channel)
                rows[event["monitor"], name] += _rows(event, channel, phases)
    for (monitor_name, name), own in rows.items():
        phases = list(dict.fromkeys(row.phase for row in own if row.phase))
        summary = monitors[monitor_name]["channels"][name]
        if sum(row.seconds for row in own) < _SHORTEST_RATE and "total" in summary:
            own, phases = [], []
            summary["missing_because"] = "The run was too short for a rate."
        summary |= _statistics(own) | {
            "phases": {p: _statistics([row for row in own if row.phase == p]) for p in phases}
        }
    return monitors


def _take(summary: dict[str, Any], channel: Event) -> None:
    if "missing_because" in channel:
        summary["missing_because"] = channel["missing_because"]
    elif channel["kind"] != "level":
        summary["total"] = summary.get("total", 0) + channel["integral"]


def _rows(event: Event, channel: Event, phases: list[str | None]) -> list[Row]:
    if "mean" not in channel:
        return []
    lengths = (max(b - a, 1e-4) for a, b in zip(event["start"], event["end"], strict=True))
    rows = map(Row, lengths, phases, channel["mean"], channel["peak"], channel["sample"])
    return [row for row in rows if row.mean is not None]


def _statistics(rows: list[Row]) -> dict[str, float | None]:
    seconds = sum(row.seconds for row in rows)
    return {
        "mean": sum(row.mean * row.seconds for row in rows) / seconds if rows else None,
        "p95": _p95(sorted((row.sample, row.seconds) for row in rows if row.sample is not None)),
        "peak": max((row.peak for row in rows if row.peak is not None), default=None),
    }


def _p95(samples: list[tuple[float, float]]) -> float | None:
    """The value that was not exceeded for 95% of the time."""
    passed = list(itertools.accumulate(seconds for _, seconds in samples))
    pairs = zip(samples, passed, strict=True)
    return next((value for (value, _), time in pairs if time >= 0.95 * passed[-1]), None)


def channels_of(summaries: Summaries, monitor: str, name: str) -> dict[str, dict[str, Any]]:
    """The channels called `name`, by device; the key is empty where there are no devices."""
    channels = summaries.get(monitor, {}).get("channels", {})
    parts = {key: key.rpartition("/") for key in channels}
    return {device: channels[key] for key, (device, _, own) in parts.items() if own == name}


def figures(
    summaries: Summaries, monitor: str, name: str, statistic: str, phase: str | None = None
) -> list[float]:
    """One for each device, or none at all if any device lacks it."""
    found: list[Any] = [
        (channel["phases"].get(phase, {}) if phase else channel).get(statistic)
        for channel in channels_of(summaries, monitor, name).values()
    ]
    return [] if None in found else found


def measured_means(summaries: Summaries, monitor: str, name: str) -> dict[str, float]:
    """By device, where known: while measuring, or over the whole run if that phase is unknown."""
    channels = channels_of(summaries, monitor, name).items()
    means = {device: each["phases"].get(MEASURE, each)["mean"] for device, each in channels}
    return {device: mean for device, mean in means.items() if mean is not None}
