"""A run's events as curves over time, in bounded space."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.core.events import Block, Evaluation, Event, MonitorSeries, ProcessStarted
from trainmark.report.text import printable
from trainmark.results.monitors import MEASURE, WARMUP, Span
from trainmark.results.process import Process
from trainmark.store import read_events

Array = NDArray[Any]

FEWEST_POINTS = 40
_UUID_LETTERS = len("GPU-1a2b")

# By monitor and channel: the panel, the curve's name, the column to draw, and its scale.
_MONITORED = {
    ("cpu", "cores"): ("CPU (cores)", "this run", "mean", 1),
    ("contention", "other_processes"): ("CPU (cores)", "other processes", "mean", 1),
    ("memory", "used"): ("Memory (MiB)", "host", "peak", 2**-20),
    ("gpu", "utilization"): ("GPU busy (%)", "GPU", "mean", 100),
    ("gpu", "memory"): ("GPU memory (MiB)", "GPU", "peak", 2**-20),
    ("gpu", "power"): ("GPU power (W)", "GPU", "mean", 1),
}
_STEP_TIME, _LOSS, _ACCURACY = "Step time (ms)", "Loss", "Accuracy (%)"
_PERPLEXITY = "Perplexity"
PANELS = [_STEP_TIME, _LOSS, _PERPLEXITY, _ACCURACY]
PANELS += dict.fromkeys(each[0] for each in _MONITORED.values())


class Curve(NamedTuple):
    panel: str
    name: str
    time: Array
    value: Array
    step: Array | None = None


def timelines(folder: Path, most_points: int) -> list[dict[str, Any]]:
    """One for what trainmark timed, and one for what a log stated, whose clock is its own."""
    by_repeat: dict[int, list[Event]] = defaultdict(list)
    for event in read_events(folder):
        by_repeat[event.repeat].append(event)
    timed: list[Curve] = []
    logged: list[Curve] = []
    spans: list[Span] = []
    logged_spans: list[Span] = []
    starts = []
    for events in by_repeat.values():
        process = Process(events)
        blocks = [block for block in process.all(Block) if block.steps > 0]
        evaluations, started = process.all(Evaluation), process.all(ProcessStarted)
        starts += [event.time for event in started]
        timed += _monitor_curves(process.all(MonitorSeries))
        if started and not any(event.from_log for event in (*blocks[:1], *evaluations)):
            timed += [*_step_curves(blocks), *_evaluation_curves(evaluations)]
            spans += process.spans()
        elif blocks:
            logged += _log_curves(blocks, logged_spans)
    found = [
        ("Time since the start (s)", min(starts, default=0.0), timed, spans),
        ("Time of the logged steps (s)", 0.0, logged, logged_spans),
    ]
    each = max(FEWEST_POINTS, most_points // max(1, len(timed) + len(logged)))
    return [_timeline(*parts, each) for parts in found if parts[2]]


def _step_curves(blocks: list[Block]) -> Iterator[Curve]:
    """A block that has no time for each step is one point, their mean."""
    if not blocks:
        return
    table = np.array([(block.time, block.seconds, block.steps) for block in blocks], float).T
    step_ns: list[Sequence[float]] = [
        block.step_ns or [1e9 * block.seconds / block.steps] for block in blocks
    ]
    time, step = _positions(table, list(map(len, step_ns)))
    name = "each step" if len(step) == step[-1] else "mean of each block of steps"
    yield Curve(_STEP_TIME, name, time, _flatten(step_ns) / 1e6, step)
    if all(losses := [block.losses or [] for block in blocks]):
        time, step = _positions(table, list(map(len, losses)))
        yield Curve(_LOSS, "training", time, _flatten(losses), step)
    top_1 = [block.hits[0] / block.work for block in blocks if block.hits and block.work]
    if len(top_1) == len(blocks):
        time, step = _positions(table, [1] * len(blocks))
        yield Curve(_ACCURACY, "training top-1", time, 100 * np.array(top_1), step)


def _flatten(lists: Sequence[Sequence[float | None]]) -> Array:
    return np.array([value for own in lists for value in own], float)


def _positions(table: Array, points: list[int]) -> tuple[Array, Array]:
    """The time and the step of so many points in each block, spread evenly over it.

    The table's rows are the blocks' end times, seconds and steps.
    """
    counts = np.array(points)
    sums = [table[2].cumsum(), counts.cumsum()]
    end, seconds, steps, last_step, last, count = np.vstack([table, *sums, counts]).repeat(
        counts, 1
    )
    left = (last - np.arange(1, len(last) + 1)) / count
    return end - left * seconds, last_step - left * steps


def _evaluation_curves(passes: list[Evaluation]) -> Iterator[Curve]:
    if not passes:
        return
    rows = [(each.time, each.step, each.top_1, each.top_5, each.loss) for each in passes]
    time, step, top_1, top_5, loss = np.array(rows, float).T
    if passes[0].loss is not None:
        yield Curve(_LOSS, "evaluation", time, loss, step)
        perplexity = np.array([each.perplexity for each in passes], float)
        yield Curve(_PERPLEXITY, "evaluation", time, perplexity, step)
        return
    yield Curve(_ACCURACY, "evaluation top-1", time, 100 * top_1, step)
    yield Curve(_ACCURACY, "evaluation top-5", time, 100 * top_5, step)


def _log_curves(blocks: list[Block], spans: list[Span]) -> Iterator[Curve]:
    """Laid end to end, after the `spans` so far, to which it adds."""
    clock, timed = spans[-1].end if spans else 0.0, []
    for block in blocks:
        phase = MEASURE if block.phase == MEASURE else WARMUP
        since = spans.pop().start if spans and spans[-1].phase == phase else clock
        clock += block.seconds
        spans.append(Span(since, clock, phase))
        timed.append(dataclasses.replace(block, time=clock))
    return _step_curves(timed)


def _monitor_curves(monitors: list[MonitorSeries]) -> Iterator[Curve]:
    for series in monitors:
        time = np.array(series.end)
        for key, channel in series.channels.items():
            device, _, own = key.rpartition("/")
            if (drawn := _MONITORED.get((series.monitor, own))) and channel.mean:
                panel, name, column, scale = drawn
                values = scale * np.array(getattr(channel, column), float)
                if len(values) != len(time):
                    raise UsageError(f"{key} has {len(values)} values for {len(time)} times.")
                if len(known := np.flatnonzero(np.isfinite(values))):
                    yield Curve(panel, device[:_UUID_LETTERS] or name, time[known], values[known])


def kept_points(values: Array, most: int) -> Array:
    """Indices of both ends and of each stretch's lowest and highest value, so spikes survive."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-len(values) // (most // 2 - 1))
    indices = np.arange(-(-len(values) // width) * width).clip(max=len(values) - 1)
    stretches = values[indices].reshape(-1, width)
    firsts = indices[::width]
    extremes = [firsts + stretches.argmin(1), firsts + stretches.argmax(1)]
    return np.unique(np.concatenate([*extremes, [0, len(values) - 1]]))


def _timeline(
    axis: str, origin: float, curves: list[Curve], spans: list[Span], most: int
) -> dict[str, Any]:
    drawn = []
    for curve in curves:
        kept = kept_points(curve.value, most)
        drawn.append(
            {
                "panel": curve.panel,
                "name": printable(curve.name),
                "time": (curve.time[kept] - origin).round(4).tolist(),
                "value": _round_values(curve.value[kept]),
                "step": None
                if curve.step is None
                else np.rint(curve.step[kept]).astype(int).tolist(),
                "thinned": len(kept) < len(curve.value),
            }
        )
    phases = [
        (round(span.start - origin, 4), round(span.end - origin, 4), printable(span.phase))
        for span in spans
    ]
    return {"axis": axis, "curves": drawn, "phases": phases}


def _round_values(values: Array) -> list[float]:
    """To four significant digits."""
    magnitude = np.floor(np.log10(np.abs(values).clip(1e-12)))
    scale = 10 ** (3 - magnitude).clip(0)
    rounded: list[float] = (np.rint(values * scale) / scale).tolist()
    return rounded
