"""When a process was starting, warming up, measuring, evaluating, or in a phase of the user's."""

import itertools
from typing import NamedTuple

from trainmark.core.events import Event

STARTUP, WARMUP, MEASURE, EVALUATION, FINISH = (
    "startup",
    "warmup",
    "measure",
    "evaluation",
    "finish",
)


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
