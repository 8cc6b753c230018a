"""A run's events as curves over time, in bounded space."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainmark.core.events import Event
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
PANELS = [_STEP_TIME, _LOSS, _ACCURACY, *dict.fromkeys(each[0] for each in _MONITORED.values())]

_DECODER = msgspec.json.Decoder(dict)


class Curve(NamedTuple):
    panel: str
    name: str
    time: Array
    value: Array
    step: Array | None = None


def timelines(folder: Path, most_points: int) -> list[dict[str, Any]]:
    """One for what trainmark timed, and one for what a log stated, whose clock is its own."""
    by_repeat = _by(read_events(folder), "repeat")
    timed: list[Curve] = []
    logged: list[Curve] = []
    spans: list[Span] = []
    logged_spans: list[Span] = []
    starts = []
    for events in by_repeat.values():
        process, kinds = Process(events), _by(events, "event")
        blocks = [block for block in kinds["block"] if block["steps"]]
        starts += [event["time"] for event in kinds["start"]]
        timed += _monitored(kinds["series"])
        if kinds["start"] and not any(e.from_log for e in blocks[:1] + kinds["evaluation"]):
            timed += [*_stepped(blocks), *_evaluated(kinds["evaluation"])]
            spans += process.spans()
        elif blocks:
            logged += _logged(blocks, logged_spans)
    found = [
        ("Time since the start (s)", min(starts, default=0.0), timed, spans),
        ("Time of the logged steps (s)", 0.0, logged, logged_spans),
    ]
    each = max(FEWEST_POINTS, most_points // max(1, len(timed) + len(logged)))
    return [_timeline(*parts, each) for parts in found if parts[2]]


def _by(events: list[Event], key: str) -> defaultdict[Any, list[Event]]:
    found = defaultdict(list)
    for event in events:
        found[event[key]].append(event)
    return found


def _stepped(blocks: list[Event]) -> Iterator[Curve]:
    """A block that has no time for each step is one point, their mean."""
    if not blocks:
        return
    table = np.array([[block[key] for block in blocks] for key in ("time", "seconds", "steps")])
    laps = [block.get("step_ns") or [1e9 * block["seconds"] / block["steps"]] for block in blocks]
    time, step = _places(table, list(map(len, laps)))
    name = "each step" if len(step) == step[-1] else "mean of each block of steps"
    yield Curve(_STEP_TIME, name, time, _joined(laps) / 1e6, step)
    if all(losses := [block.get("losses", []) for block in blocks]):
        time, step = _places(table, list(map(len, losses)))
        yield Curve(_LOSS, "training", time, _joined(losses), step)
    if all("hits" in block for block in blocks):
        time, step = _places(table, [1] * len(blocks))
        shares = np.array([block["hits"][0] / block["work"] for block in blocks])
        yield Curve(_ACCURACY, "training top-1", time, 100 * shares, step)


def _joined(lists: list[list[Any]]) -> Array:
    return np.array([value for own in lists for value in own], float)


def _places(table: Array, points: list[int]) -> tuple[Array, Array]:
    """The time and the step of so many points in each block, spread evenly over it."""
    counts = np.array(points)
    sums = [table[2].cumsum(), counts.cumsum()]
    end, seconds, steps, last_step, last, count = np.vstack([table, *sums, counts]).repeat(
        counts, 1
    )
    left = (last - np.arange(1, len(last) + 1)) / count
    return end - left * seconds, last_step - left * steps


def _evaluated(passes: list[Event]) -> Iterator[Curve]:
    for top in (1, 5) if passes else ():
        rows = [(each["time"], each[f"top_{top}"], each["step"]) for each in passes]
        time, share, step = np.array(rows, float).T
        yield Curve(_ACCURACY, f"evaluation top-{top}", time, 100 * share, step)


def _logged(blocks: list[Event], spans: list[Span]) -> Iterator[Curve]:
    """Laid end to end, after the `spans` so far, to which it adds."""
    clock, placed = spans[-1].end if spans else 0.0, []
    for block in blocks:
        phase = MEASURE if block["phase"] == MEASURE else WARMUP
        since = spans.pop().start if spans and spans[-1].phase == phase else clock
        clock += block["seconds"]
        spans.append(Span(since, clock, phase))
        placed.append(block | {"time": clock})
    return _stepped(placed)


def _monitored(series: list[Event]) -> Iterator[Curve]:
    for event in series:
        time = np.array(event["end"])
        for key, channel in event["channels"].items():
            device, _, own = key.rpartition("/")
            if (drawn := _MONITORED.get((event["monitor"], own))) and "mean" in channel:
                panel, name, column, scale = drawn
                values = scale * np.array(channel[column], float)
                if len(known := np.flatnonzero(np.isfinite(values))):
                    yield Curve(panel, device[:_UUID_LETTERS] or name, time[known], values[known])


def kept_points(values: Array, most: int) -> Array:
    """Indices of both ends and of each stretch's lowest and highest value, so spikes survive."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-len(values) // (most // 2 - 1))
    places = np.arange(-(-len(values) // width) * width).clip(max=len(values) - 1)
    stretches = values[places].reshape(-1, width)
    firsts = places[::width]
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
                "value": _shortened(curve.value[kept]),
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


def _shortened(values: Array) -> list[float]:
    """To four significant digits."""
    magnitude = np.floor(np.log10(np.abs(values).clip(1e-12)))
    scale = 10 ** (3 - magnitude).clip(0)
    shortened: list[float] = (np.rint(values * scale) / scale).tolist()
    return shortened
