"""Valid runs as points of charts, with what each did and on what."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from trainmark.core.result import Metric, Result
from trainmark.report.entries import Entry
from trainmark.report.figures import interval_text
from trainmark.report.text import amount, number
from trainmark.report.titles import work
from trainmark.results.comparable import HARDWARE, comparison_key, is_ours

T = TypeVar("T")
Facts = tuple[tuple[str, str], ...]  # sorted by name

MOST_NAMED_HOSTS = 16  # any more are taken for throwaway machines, whose names mean nothing
_LONGEST_FACT = 60

_NOT_WORK = (*HARDWARE, "framework", "device", "devices", "hosts_count", "server_hosts", "servers")


@dataclass(frozen=True)
class Point:
    run: int  # its place in the report
    entry: Entry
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


def points_of(entries: Sequence[Entry]) -> list[Point]:
    hosts = {str(entry.result.machine.get("hostname")) for entry in entries}
    named = len(hosts) <= MOST_NAMED_HOSTS
    return [
        Point(place, entry, entry.rate, work_of(entry.result), _setup_of(entry.result, named))
        for place, entry in enumerate(entries)
        if entry.rate
    ]


def work_of(result: Result) -> Facts:
    """Equal for runs whose devices each do the same. No two imported runs are known to."""
    facts: dict[str, Any] = dict(comparison_key(result, _NOT_WORK, settings=False))
    # The default learning rate grows with the devices, which is no reason to part their runs.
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
        | {"version": result.software.get("framework_version")}
        | {"host": result.machine.get("hostname") if names_host else None}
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
    alone = dataclasses.replace(result, spec=result.spec | {"devices": 1, "hosts_count": 1})
    return work(alone, whole_sweep)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def distinctions(titled: Sequence[tuple[str, Facts]]) -> list[str]:
    """For each, the facts that tell it from the others with its title."""
    found = [""] * len(titled)
    for places in grouped(range(len(titled)), lambda place: titled[place][0]):
        facts = [dict(titled[place][1]) for place in places]
        names = sorted({name for own in facts for name in own})
        differing = [name for name in names if len({own.get(name) for own in facts}) > 1]
        for place, own in zip(places, facts, strict=True):
            parts = (f"{name}={_shortened(own[name])}" for name in differing if name in own)
            found[place] = ", ".join(parts)
    return found


def _shortened(text: str) -> str:
    half = _LONGEST_FACT // 2
    return text if len(text) <= _LONGEST_FACT else f"{text[:half]}…{text[-half:]}"
