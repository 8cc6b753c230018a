"""Valid runs as points of charts. A chart has one unit, and its labels say all that differs."""

import dataclasses
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from trainmark.core.result import Metric, Options, Result
from trainmark.report.entries import ReportEntry
from trainmark.report.figures import HARDWARE_METRICS, interval_text
from trainmark.report.text import amount, number
from trainmark.report.titles import device_count, sizes, work
from trainmark.results.comparable import (
    HARDWARE,
    belongs_in_history,
    comparison_key,
    differences,
    is_ours,
)
from trainmark.spec.options import options_of
from trainmark.spec.tf_cnn_options import ReductionOptions
from trainmark.stats.change_points import SHORTEST_LEVEL, change_points

T = TypeVar("T")
Facts = tuple[tuple[str, str], ...]  # sorted by name

MOST_NAMED_HOSTS = 16  # any more are taken for throwaway machines, whose names mean nothing
_LONGEST_FACT = 60

_NOT_WORK = (*HARDWARE, "framework", "device", "devices", "hosts_count", "server_hosts", "servers")

Chart = dict[str, Any]
Line = tuple[str, list[dict[str, Any]]]

_SCALING = ("train", "stencil2d", "hpcg")  # whose ideal rate grows with the devices
_BANDWIDTHS = ("algorithm_bandwidth", "bus_bandwidth", *HARDWARE_METRICS)
_COUNTS = ("devices", "hosts_count", "device_index", "host")
_STRATEGY_OPTIONS = (
    *("strategy", "servers", "server_hosts", "parameter_device", "tensor_parallel"),
    *(each.key for each in options_of(ReductionOptions)),
)

_MOST_DIFFERENCES = 12


@dataclass(frozen=True)
class Point:
    run: int  # its index in the report
    entry: ReportEntry
    rate: Metric
    work: Facts
    setup: Facts

    @property
    def result(self) -> Result:
        return self.entry.result

    def at(self, x: object = None, metric: Metric | None = None) -> dict[str, Any]:
        """As the page draws it."""
        metric = metric or self.rate
        return {
            "run": self.run,
            "x": x,
            "value": metric.value,
            "low": metric.low,
            "high": metric.high,
            "interval": interval_text(metric),
            "number": number(metric.value),
            "text": amount(metric.value, metric.unit),
        }


def points_of(entries: Sequence[ReportEntry]) -> list[Point]:
    hosts = {entry.result.machine.hostname for entry in entries}
    named = len(hosts) <= MOST_NAMED_HOSTS
    return [
        Point(index, entry, entry.rate, work_of(entry.result), _setup_of(entry.result, named))
        for index, entry in enumerate(entries)
        if entry.rate
    ]


def work_of(result: Result) -> Facts:
    """Equal for runs whose devices each do the same. No two imported runs are known to."""
    facts: dict[str, Any] = dict(comparison_key(result, _NOT_WORK, settings=False))
    # The default learning rate grows with the devices, which is no reason to chart them apart.
    facts["learning_rate"] = result.requested.get("learning_rate")
    facts["unit"] = result.metrics["throughput"].unit if "throughput" in result.metrics else None
    is_imported = not is_ours(result) and result.benchmark not in ("watch", "monitor")
    return facts_of(facts | {"run": result.id if is_imported else None})


def _setup_of(result: Result, names_host: bool) -> Facts:
    """Gates look past versions and hosts, which are just what a reader wants to compare."""
    done = dict(comparison_key(result, _NOT_WORK, settings=False))
    return facts_of(
        {name: value for name, value in comparison_key(result) if name not in done}
        | {key: result.requested.get(key) for key in ("image", "python", "with", "engine_option")}
        | {key: result.spec.get(key) for key in ("threads", "device_index")}
        | {"version": result.software.framework_version}
        | {"host": result.machine.hostname if names_host else None}
    )


def facts_of(facts: Mapping[str, Any]) -> Facts:
    known = (item for item in facts.items() if item[1] not in (None, [], ()))
    return tuple(sorted((name, _text(value)) for name, value in known))


def _text(value: object, joint: str = " ") -> str:
    if isinstance(value, list | tuple):  # a mapping comes as pairs
        return joint.join(_text(item, "=") for item in value)
    return str(value)


def only(facts: Facts, names: Collection[str]) -> Facts:
    return tuple(fact for fact in facts if fact[0] in names)


def without(facts: Facts, names: Collection[str]) -> Facts:
    return tuple(fact for fact in facts if fact[0] not in names)


def work_title(result: Result, whole_sweep: bool = False) -> str:
    """Of one device's work."""
    alone = dataclasses.replace(
        result, spec=Options.of(result.spec | {"devices": 1, "hosts_count": 1})
    )
    return work(alone, whole_sweep)


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def distinguishing_facts(titled: Sequence[tuple[str, Facts]]) -> list[str]:
    """For each, the facts in which it differs from the others with its title."""
    found = [""] * len(titled)
    for indices in group_by(range(len(titled)), lambda index: titled[index][0]):
        facts = [dict(titled[index][1]) for index in indices]
        names = sorted({name for own in facts for name in own})
        differing = [name for name in names if len({own.get(name) for own in facts}) > 1]
        for index, own in zip(indices, facts, strict=True):
            parts = (f"{name}={_abbreviate(own[name])}" for name in differing if name in own)
            found[index] = ", ".join(parts)
    return found


def _abbreviate(text: str) -> str:
    half = _LONGEST_FACT // 2
    return text if len(text) <= _LONGEST_FACT else f"{text[:half]}…{text[-half:]}"


class Grouping(NamedTuple):
    """Points with equal facts and titles belong together."""

    facts: Callable[[Point], Facts]
    title: Callable[[Point], str]

    def groups(self, points: Sequence[Point]) -> list[tuple[str, str, list[Point]]]:
        """Each group's title, how it differs from others with that title, and its points."""
        groups = group_by(points, lambda point: (self.facts(point), self.title(point)))
        titled = [(self.title(own[-1]), self.facts(own[-1])) for own in groups]
        titles = (title for title, _ in titled)
        return list(zip(titles, distinguishing_facts(titled), groups, strict=True))

    def labelled_groups(self, points: Sequence[Point]) -> list[tuple[str, list[Point]]]:
        return [(join_labels(title, more), own) for title, more, own in self.groups(points)]


def join_labels(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def _chart(title: str, subtitle: str, unit: str, lines: Sequence[Line]) -> Chart:
    drawn = [{"label": label, "points": points} for label, points in lines]
    return {"title": title, "subtitle": subtitle, "unit": unit, "lines": drawn}


def place_of(point: Point) -> str:
    return point.entry.where or "Imported logs, from unknown machines"


def _bars(points: Sequence[Point], charts: Grouping, bars: Grouping) -> list[Chart]:
    return [
        _chart(
            title,
            subtitle,
            own[0].rate.unit,
            [
                (label, [point.at() for point in group])
                for label, group in bars.labelled_groups(own)
            ],
        )
        for title, subtitle, own in charts.groups(points)
    ]


def across_setups(points: Sequence[Point]) -> list[Chart]:
    return _bars(
        points,
        Grouping(lambda point: point.work, lambda point: work_title(point.result)),
        Grouping(lambda point: point.setup, place_of),
    )


def across_work(points: Sequence[Point]) -> list[Chart]:
    def setup(point: Point) -> Facts:
        machine = only(point.setup, ("host", *HARDWARE))
        own = {"benchmark": point.result.benchmark, "unit": point.rate.unit}
        return (*machine, *own.items())

    def label(point: Point) -> str:
        return join_labels(point.entry.work, point.result.labels.get("log", ""))

    return _bars(points, Grouping(setup, place_of), Grouping(lambda p: p.work + p.setup, label))


def _devices(point: Point) -> int:
    return device_count(point.result.spec)


def _strategy_label(point: Point) -> str:
    spec = point.result.spec
    spread = f", {spec.devices} on each host" if (spec.hosts_count or 1) > 1 else ""
    ranks = spec.get("tensor_parallel", 1)
    split = f", tensor parallel {ranks}" if ranks != 1 else ""
    return f"{spec.get('strategy') or point.result.benchmark}{split}{spread}"


def scaling(points: Sequence[Point]) -> list[Chart]:
    def same_devices(point: Point) -> Facts:
        # A CPU rank is its threads, whereas a GPU's threads and cores only help it.
        helpers = ["threads", "usable_cores"] if point.result.machine.gpu else []
        return point.work + without(point.setup, [*_COUNTS, *_STRATEGY_OPTIONS, *helpers])

    ours = [
        point
        for point in points
        if point.result.benchmark in _SCALING and is_ours(point.result)
        if isinstance(point.result.spec.get("devices", 1), int)
    ]
    charts = Grouping(same_devices, lambda point: work_title(point.result))
    strategies = Grouping(lambda point: only(point.setup, _STRATEGY_OPTIONS), _strategy_label)
    groups = group_by(ours, same_devices)
    found = [point for own in groups if len(set(map(_devices, own))) > 1 for point in own]
    made = []
    for title, more, own in charts.groups(found):
        alone = [point.at(1) for point in own if _devices(point) == 1]  # every line's start
        lines = [
            (label, alone + [point.at(_devices(point)) for point in group])
            for label, group in strategies.labelled_groups(
                [point for point in own if _devices(point) > 1]
            )
        ]
        subtitle = join_labels(place_of(min(own, key=_devices)), more)
        made.append(_chart(title, subtitle, own[0].rate.unit, lines))
    return made


def bandwidth(points: Sequence[Point]) -> list[Chart]:
    ours = [point for point in points if is_ours(point.result)]
    swept = [p for p in ours if p.rate.unit == "GB/s" and sizes(p.result.spec)]
    charts = Grouping(
        lambda point: without(point.work, ["size"]) + point.setup,
        lambda point: work_title(point.result, whole_sweep=True),
    )
    made = []
    for title, more, own in charts.groups(swept):
        lines: dict[str, list[dict[str, Any]]] = {}
        for point in own:
            for name in filter(point.result.value, _BANDWIDTHS):
                drawn = point.at(sizes(point.result.spec)[0], point.result.metrics[name])
                lines.setdefault(name.replace("_", " "), []).append(drawn)
        made.append(_chart(title, join_labels(place_of(own[0]), more), "GB/s", list(lines.items())))
    return made


def over_time(points: Sequence[Point]) -> list[Chart]:
    """Those with a change first, then the longest."""
    comparable = Grouping(
        lambda point: facts_of(dict(comparison_key(point.result)) | {"unit": point.rate.unit}),
        lambda point: point.entry.work,
    )
    groups = comparable.groups([point for point in points if belongs_in_history(point.result)])
    charts = [
        {"title": title, "subtitle": join_labels(f"Newest: {place_of(own[-1])}", more)}
        | _history(own)
        for title, more, own in groups
        if len(own) > 1
    ]
    return sorted(charts, key=lambda chart: (not chart["changes"], -len(chart["points"])))


def _history(points: list[Point]) -> Chart:
    rates = [point.rate.value or 0.0 for point in points]
    starts = change_points(rates)
    spans = list(itertools.pairwise([0, *starts, len(points)]))
    levels = [statistics.median(rates[first:end]) for first, end in spans]
    return {
        "unit": points[0].rate.unit,
        "fewest_runs": 2 * SHORTEST_LEVEL,  # in which a change can be found
        "points": [point.at() for point in points],
        "levels": [
            {"first": points[first].run, "last": points[end - 1].run, "value": level}
            for (first, end), level in zip(spans, levels, strict=True)
        ],
        "changes": [
            _change(points[start - 1], points[start], after / before)
            for start, (before, after) in zip(starts, itertools.pairwise(levels), strict=True)
        ],
    }


def _change(before: Point, after: Point, ratio: float) -> dict[str, Any]:
    found = list(map(str, differences(before.result, after.result)))
    if (more := len(found) - _MOST_DIFFERENCES) > 0:
        found[_MOST_DIFFERENCES:] = [f"and {more} more"]
    text = f"{ratio - 1:+.1%}".replace("-", "−")
    return {"before": before.run, "run": after.run, "text": text, "differences": found}
