"""Which runs share a chart. A chart has one unit, and its labels say all that differs in it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainmark.report.hardware import FIGURES
from trainmark.report.html.points import (
    Facts,
    Point,
    distinctions,
    grouped,
    only,
    without,
    work_title,
)
from trainmark.results.comparable import HARDWARE, is_ours
from trainmark.spec.distributed import ReductionOptions
from trainmark.spec.options import options_of

Chart = dict[str, Any]
Line = tuple[str, list[dict[str, Any]]]

_SCALING = ("train", "stencil2d", "hpcg")  # whose ideal rate grows with the devices
_BANDWIDTHS = ("algorithm_bandwidth", "bus_bandwidth", *FIGURES)
_COUNTS = ("devices", "hosts_count", "device_index", "host")
_WAYS = (
    *("strategy", "servers", "server_hosts", "parameter_device"),
    *(each.key for each in options_of(ReductionOptions)),
)


class Sorting(NamedTuple):
    """Points with equal facts and titles belong together."""

    facts: Callable[[Point], Facts]
    title: Callable[[Point], str]

    def of(self, points: Sequence[Point]) -> list[tuple[str, str, list[Point]]]:
        """Each group's title, what tells it from others with that title, and its points."""
        groups = grouped(points, lambda point: (self.facts(point), self.title(point)))
        titled = [(self.title(own[-1]), self.facts(own[-1])) for own in groups]
        titles = (title for title, _ in titled)
        return list(zip(titles, distinctions(titled), groups, strict=True))

    def labelled(self, points: Sequence[Point]) -> list[tuple[str, list[Point]]]:
        return [(joined(title, more), own) for title, more, own in self.of(points)]


def joined(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def _chart(title: str, subtitle: str, unit: str, lines: Sequence[Line]) -> Chart:
    drawn = [{"label": label, "points": points} for label, points in lines]
    return {"title": title, "subtitle": subtitle, "unit": unit, "lines": drawn}


def place_of(point: Point) -> str:
    return point.entry.where or "Imported logs, from unknown machines"


def _bars(points: Sequence[Point], charts: Sorting, bars: Sorting) -> list[Chart]:
    return [
        _chart(
            title,
            subtitle,
            own[0].rate.unit,
            [(label, [point.at() for point in like]) for label, like in bars.labelled(own)],
        )
        for title, subtitle, own in charts.of(points)
    ]


def across_setups(points: Sequence[Point]) -> list[Chart]:
    return _bars(
        points,
        Sorting(lambda point: point.work, lambda point: work_title(point.result)),
        Sorting(lambda point: point.setup, place_of),
    )


def across_work(points: Sequence[Point]) -> list[Chart]:
    def setup(point: Point) -> Facts:
        machine = only(point.setup, ("host", *HARDWARE))
        own = {"benchmark": point.result.benchmark, "unit": point.rate.unit}
        return (*machine, *own.items())

    def label(point: Point) -> str:
        return joined(point.entry.work, point.result.labels.get("log", ""))

    return _bars(points, Sorting(setup, place_of), Sorting(lambda p: p.work + p.setup, label))


def _devices(point: Point) -> int:
    return int(point.result.spec.get("devices", 1) * point.result.spec.get("hosts_count", 1))


def _way(point: Point) -> str:
    spec = point.result.spec
    spread = f", {spec['devices']} on each host" if spec.get("hosts_count", 1) > 1 else ""
    return f"{spec.get('strategy') or point.result.benchmark}{spread}"


def scaling(points: Sequence[Point]) -> list[Chart]:
    def same_devices(point: Point) -> Facts:
        # A CPU rank is its threads, whereas a GPU's threads and cores only help it.
        helpers = ["threads", "usable_cores"] if point.result.machine.get("gpu") else []
        return point.work + without(point.setup, [*_COUNTS, *_WAYS, *helpers])

    ours = [
        point
        for point in points
        if point.result.benchmark in _SCALING and is_ours(point.result)
        if isinstance(point.result.spec.get("devices", 1), int)
    ]
    charts = Sorting(same_devices, lambda point: work_title(point.result))
    ways = Sorting(lambda point: only(point.setup, _WAYS), _way)
    groups = grouped(ours, same_devices)
    found = [point for own in groups if len(set(map(_devices, own))) > 1 for point in own]
    made = []
    for title, more, own in charts.of(found):
        alone = [point.at(1) for point in own if _devices(point) == 1]  # every line's start
        lines = [
            (label, alone + [point.at(_devices(point)) for point in like])
            for label, like in ways.labelled([point for point in own if _devices(point) > 1])
        ]
        subtitle = joined(place_of(min(own, key=_devices)), more)
        made.append(_chart(title, subtitle, own[0].rate.unit, lines))
    return made


def bandwidth(points: Sequence[Point]) -> list[Chart]:
    ours = [point for point in points if is_ours(point.result)]
    swept = [p for p in ours if p.rate.unit == "GB/s" and p.result.spec.get("size")]
    charts = Sorting(
        lambda point: without(point.work, ["size"]) + point.setup,
        lambda point: work_title(point.result, whole_sweep=True),
    )
    made = []
    for title, more, own in charts.of(swept):
        lines: dict[str, list[dict[str, Any]]] = {}
        for point in own:
            for name in filter(point.result.value, _BANDWIDTHS):
                drawn = point.at(point.result.spec["size"][0], point.result.metrics[name])
                lines.setdefault(name.replace("_", " "), []).append(drawn)
        made.append(_chart(title, joined(place_of(own[0]), more), "GB/s", list(lines.items())))
    return made
