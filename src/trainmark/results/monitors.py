"""A process's phases, the monitors' summaries over each, and the metrics that follow from them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from trainmark.core.events import Block, ChannelSeries, MonitorSeries, ResourceUsage
from trainmark.core.result import ChannelSummary, Metric, MonitorSummary, Statistics

Summaries = dict[str, MonitorSummary]  # by monitor

STARTUP, WARMUP, MEASURE = "startup", "warmup", "measure"
EVALUATION, FINISH = "evaluation", "finish"

_SHORTEST_RATE = 0.2  # seconds; over less, a counter's own steps would decide the figure
_ENERGY_MONITORS = {"gpu": "the GPUs", "rapl": "the CPU packages"}


class Span(NamedTuple):
    start: float
    end: float
    phase: str


def find_spans(
    start: float, end: float, warmup: list[Block], measured: list[Block], marked: list[Span]
) -> list[Span]:
    """In order, and without overlap. `marked` are the evaluations and the user's phases."""
    marked, blocks = sorted(marked), warmup + measured
    if not blocks:
        return marked
    first = max(start, blocks[0].time - blocks[0].seconds)
    edges = [start, first, warmup[-1].time if warmup else first, blocks[-1].time, end]
    names = (STARTUP, WARMUP, MEASURE, FINISH)
    spans = list(marked)
    for name, (since, until) in zip(names, itertools.pairwise(edges), strict=True):
        for other in marked:
            if other.end > since and other.start < until:
                spans.append(Span(since, other.start, name))
                since = other.end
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


class _Sample(NamedTuple):
    seconds: float
    phase: str | None
    mean: float
    peak: float | None
    sample: float | None


def summarise(processes: Iterable[tuple[list[MonitorSeries], list[Span]]]) -> Summaries:
    """From each process's series and phases. Repeats are pooled."""
    missing: dict[str, str | None] = {}
    series: dict[str, dict[str, list[ChannelSeries]]] = defaultdict(lambda: defaultdict(list))
    samples: dict[tuple[str, str], list[_Sample]] = defaultdict(list)
    for events, spans in processes:
        for event in events:
            missing[event.monitor] = missing.get(event.monitor) or event.missing_because
            phases = phase_of_each(event.start, event.end, spans)
            lengths = [max(b - a, 1e-4) for a, b in zip(event.start, event.end, strict=True)]
            for name, channel in event.channels.items():
                series[event.monitor][name].append(channel)
                points = zip(
                    lengths, phases, channel.mean, channel.peak, channel.sample, strict=False
                )
                samples[event.monitor, name] += [
                    _Sample(seconds, phase, mean, peak, sample)
                    for seconds, phase, mean, peak, sample in points
                    if mean is not None
                ]
    return {
        monitor: MonitorSummary(
            missing_because=reason,
            channels={
                name: _summary(own, samples[monitor, name]) for name, own in series[monitor].items()
            },
        )
        for monitor, reason in missing.items()
    }


def _summary(series: list[ChannelSeries], samples: list[_Sample]) -> ChannelSummary:
    found: dict[str, Any] = {"unit": series[0].unit}
    for each in series:
        if each.missing_because:
            found["missing_because"] = each.missing_because
        elif each.kind != "level":
            found["total"] = found.get("total", 0) + each.integral
    if "total" in found and sum(each.seconds for each in samples) < _SHORTEST_RATE:
        samples, found["missing_because"] = [], "The run was too short for a rate."
    names = dict.fromkeys(each.phase for each in samples if each.phase)
    phases = {name: _statistics([s for s in samples if s.phase == name]) for name in names}
    return ChannelSummary.of(found | _statistics(samples) | {"phases": phases})


def _statistics(samples: list[_Sample]) -> Statistics:
    seconds = sum(each.seconds for each in samples)
    return Statistics(
        mean=sum(each.mean * each.seconds for each in samples) / seconds if samples else None,
        p95=_p95(sorted((s.sample, s.seconds) for s in samples if s.sample is not None)),
        peak=max((each.peak for each in samples if each.peak is not None), default=None),
    )


def _p95(samples: list[tuple[float, float]]) -> float | None:
    """The value that was not exceeded for 95% of the time."""
    passed = list(itertools.accumulate(seconds for _, seconds in samples))
    pairs = zip(samples, passed, strict=True)
    return next((value for (value, _), time in pairs if time >= 0.95 * passed[-1]), None)


def channels_of(summaries: Summaries, monitor: str, name: str) -> dict[str, ChannelSummary]:
    """The channels called `name`, by device; the key is empty where there are no devices."""
    channels = summaries[monitor].channels if monitor in summaries else {}
    parts = {key: key.rpartition("/") for key in channels}
    return {device: channels[key] for key, (device, _, own) in parts.items() if own == name}


def measured_means(summaries: Summaries, monitor: str, name: str) -> dict[str, float]:
    """By device, where known: while measuring, or over the whole run if that phase is unknown."""
    channels = channels_of(summaries, monitor, name).items()
    means = {device: each.phases.get(MEASURE, each).mean for device, each in channels}
    return {device: mean for device, mean in means.items() if mean is not None}


def usage_metrics(
    summaries: Summaries, usage: ResourceUsage | None
) -> Iterator[tuple[str, Metric]]:
    """Of one process. The kernel's totals and the samples each miss things, and neither adds."""

    def sampled(monitor: str, name: str, statistic: Literal["peak", "total"]) -> list[float]:
        if monitor in summaries and summaries[monitor].missing_because:
            return []
        channels = channels_of(summaries, monitor, name).values()
        return _of_every_device([getattr(channel, statistic) for channel in channels])

    def largest(counted: float | None, samples: list[float]) -> float | None:
        return max(samples if counted is None else [*samples, counted], default=None)

    if usage or summaries:
        usage = usage or ResourceUsage(peak_memory=None, cpu_time=None)
        peak = largest(usage.peak_memory, sampled("memory", "used", "peak"))
        seconds = largest(usage.cpu_time, sampled("cpu", "cores", "total"))
        yield "peak_memory", Metric(peak, "bytes", "lower")
        yield "cpu_time", Metric(seconds, "s")
    if peaks := sampled("gpu", "memory", "peak"):
        yield "gpu_peak_memory", Metric(max(peaks), "bytes", "lower")
    for name, monitor in (("gpu_energy", "gpu"), ("cpu_energy", "rapl")):
        if joules := sampled(monitor, "energy", "total"):
            yield name, Metric(sum(joules), "J", "lower")


def efficiency(summaries: Summaries, throughput: Metric) -> tuple[Metric, str] | None:
    """Work for each joule while measuring, and a note on whose joules those are."""
    energy = {name: channels_of(summaries, name, "energy").values() for name in _ENERGY_MONITORS}
    watts = {
        name: _of_every_device([each.phases.get(MEASURE, Statistics()).mean for each in channels])
        for name, channels in energy.items()
    }
    total = sum(map(sum, watts.values()))
    if not (total and throughput.value) or (energy["gpu"] and not watts["gpu"]):
        return None
    sources = " and ".join(title for name, title in _ENERGY_MONITORS.items() if watts[name])
    unit = throughput.unit.removesuffix("/s") + "/J"
    note = f"Work per joule counts all the energy of {sources}, and no other."
    return Metric(throughput.value / total, unit, "higher"), note


def _of_every_device(values: list[float | None]) -> list[float]:
    """None at all if any device lacks one."""
    return [] if None in values else [value for value in values if value is not None]
