"""Gates, and what they say of a run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from packaging.specifiers import SpecifierSet

from trainmark.analysis.comparable import (
    Key,
    comparison_key,
    conflicts,
    mismatches,
    software_key,
)
from trainmark.analysis.evidence import ERROR_RATE, TOLERANCE, Verdict, worst
from trainmark.analysis.versions import in_range
from trainmark.core.result import Result
from trainmark.results.selection import facts_named, has_fact

Wanted = str | SpecifierSet | None


@dataclass(frozen=True)
class Limit:
    kind: Literal["min", "max"]
    value: float | Mapping[SpecifierSet, float]
    version_of: str | None = None


@dataclass(frozen=True)
class Relative:
    """Against a baseline's runs or, without any, against the history."""

    runs: tuple[Result, ...] | None = None
    tolerance: float = TOLERANCE
    may_differ: tuple[str, ...] = ()
    better: str | None = None
    since: str = ""  # the start of an id

    @functools.cached_property
    def _runs_by_key(self) -> dict[Key, list[Result]]:
        groups = defaultdict(list)
        for run in self.runs or ():
            groups[comparison_key(run, self.may_differ, settings=False)].append(run)
        return dict(groups)

    def runs_like(self, run: Result, metric: str) -> list[Result]:
        """Of the same work and hardware; and, where there are such, of its settings and code."""
        like = self._runs_by_key.get(comparison_key(run, self.may_differ, settings=False), [])
        like = [each for each in like if not mismatches(each, run, metric, self.may_differ)]
        settings = comparison_key(run, self.may_differ)
        preferences: tuple[Callable[[Result], bool], ...] = (
            lambda old: comparison_key(old, self.may_differ) == settings,
            lambda old: all(each.section != "settings" for each in conflicts(old, run)),
            lambda old: software_key(old) == software_key(run),
            lambda old: not conflicts(old, run),
            lambda old: comparison_key(old) == comparison_key(run),
        )
        for prefers in preferences:
            like = list(filter(prefers, like)) or like
        return like


@dataclass(frozen=True, eq=False)
class Gate:
    name: str
    metric: str
    rule: Limit | Relative
    where: Mapping[str, tuple[Wanted, ...]] = field(default_factory=dict)
    error_rate: float = ERROR_RATE
    optional: bool = False  # it may match no run

    def unmet(self, result: Result) -> list[str]:
        """The keys of `where` that the run does not match."""
        return [
            key
            for key, choices in self.where.items()
            if not any(_matches(result, key, wanted) for wanted in choices)
        ]


def _matches(result: Result, key: str, wanted: Wanted) -> bool:
    if not facts_named(result, key):  # only a label's name can have capitals or hyphens
        key = key.lower().replace("-", "_")
    if wanted is None:
        return all(value in ([], {}) for value in facts_named(result, key))
    if isinstance(wanted, str):
        return has_fact(result, key, wanted)
    return any(in_range(value, wanted) for value in facts_named(result, key))


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """One gate on one run. The figures are in the metric's unit."""

    gate: str
    metric: str | None
    verdict: Verdict
    reason: str
    runs: tuple[str, ...] = ()  # the run's id, and those of its further repeats
    subject: str | None = None
    processes: int | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: str | None = None
    limit: float | None = None
    better: str | None = None  # the side of the limit that passes
    reference: float | None = None  # the baseline's or the history's level


@dataclass(frozen=True)
class Outcome:
    judgements: list[Judgement]
    unchecked: list[str]  # the runs that no gate matches

    @property
    def verdict(self) -> Verdict:
        return worst([each.verdict for each in self.judgements])

    def to_dict(self) -> dict[str, Any]:
        gates = [vars(each) | {"runs": list(each.runs)} for each in self.judgements]
        return {"verdict": self.verdict, "gates": gates, "unchecked": self.unchecked}
