"""Summaries of the monitors' series, over a whole run and over each of its phases."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainmark.core.events import Event
from trainmark.core.result import Metric

STARTUP, WARMUP, MEASURE, EVALUATION, FINISH = (
    "startup",
    "warmup",
    "measure",
    "evaluation",
    "finish",
)

Summaries = dict[str, dict[str, Any]]  # by monitor

_SHORTEST_RATE = 0.2  # seconds; over less, a counter's own steps would decide the figure

_ENERGY_MONITORS = {"gpu": "the GPUs", "rapl": "the CPU packages"}


class Span(NamedTuple):
    start: float
    end: float
    phase: str


def find_spans(
    start: float, end: float, warmup: list[Event], measured: list[Event], marked: list[Event]
) -> list[Span]:
    """In order, and without overlap. `marked` events end a phase that lasted their `seconds`."""
    pauses = sorted(
        Span(event["time"] - event["seconds"], event["time"], event.get("name", EVALUATION))
        for event in marked
    )
    blocks = warmup + measured
    if not blocks:
        return pauses
    first = max(start, blocks[0]["time"] - blocks[0]["seconds"])
    edges = [start, first, warmup[-1]["time"] if warmup else first, blocks[-1]["time"], end]
    names = (STARTUP, WARMUP, MEASURE, FINISH)
    spans = list(pauses)
    for name, (since, until) in zip(names, itertools.pairwise(edges), strict=True):
        for pause in pauses:
            if pause.end > since and pause.start < until:
                spans.append(Span(since, pause.start, name))
                since = pause.end
        spans.append(Span(since, until, name))
    return sorted(span for span in spans if span.end > span.start)


def phase_of_each(starts: list[float], ends: list[float], spans: list[Span]) -> list[str | None]:
    """For each interval, in order, the phase that fills most of it."""
    found: list[str | None] = []
    first = 0
    for start, end in zip(starts, ends, strict=True):
        while first < len(spans) and spans[first].end <= start:
            first += 1
        shares: dict[str, float] = {}
        for index in range(first, len(spans)):
            since, until, phase = spans[index]
            if since >= end:
                break
            shares[phase] = shares.get(phase, 0.0) + min(end, until) - max(start, since)
        found.append(next((name for name in shares if shares[name] > (end - start) / 2), None))
    return found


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


def usage_metrics(summaries: Summaries, ending: Event) -> Iterator[tuple[str, Metric]]:
    """Of one process. The kernel's totals and the samples each miss things, and neither adds."""

    def whole(monitor: str, name: str, statistic: str) -> list[float]:
        complete = not summaries.get(monitor, {}).get("missing_because")
        return figures(summaries, monitor, name, statistic) if complete else []

    def largest(key: str, sampled: list[float]) -> float | None:
        return max(sampled + ([] if ending.get(key) is None else [ending[key]]), default=None)

    if ending or summaries:
        peak = largest("peak_memory", whole("memory", "used", "peak"))
        yield "peak_memory", Metric(peak, "bytes", "lower")
        yield "cpu_time", Metric(largest("cpu_time", whole("cpu", "cores", "total")), "s")
    if peaks := whole("gpu", "memory", "peak"):
        yield "gpu_peak_memory", Metric(max(peaks), "bytes", "lower")
    for name, monitor in (("gpu_energy", "gpu"), ("cpu_energy", "rapl")):
        if joules := whole(monitor, "energy", "total"):
            yield name, Metric(sum(joules), "J", "lower")


def efficiency(summaries: Summaries, throughput: Metric) -> tuple[Metric, str] | None:
    """Work for each joule while measuring, and a note on whose joules those are."""
    watts = {name: figures(summaries, name, "energy", "mean", MEASURE) for name in _ENERGY_MONITORS}
    total = sum(map(sum, watts.values()))
    if not (total and throughput.value) or (
        channels_of(summaries, "gpu", "energy") and not watts["gpu"]
    ):
        return None
    sources = " and ".join(title for name, title in _ENERGY_MONITORS.items() if watts[name])
    unit = throughput.unit.removesuffix("/s") + "/J"
    note = f"Work per joule counts all the energy of {sources}, and no other."
    return Metric(throughput.value / total, unit, "higher"), note
