"""Gates, and what they say of a run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from trainmark.core.result import Result
from trainmark.results.comparable import Key, comparison_key, conflicts, mismatches, software_key
from trainmark.stats.estimates import ERROR_RATE, Verdict, worst
from trainmark.store.selection import facts_named, has_fact

Wanted = str | SpecifierSet | None
Pool = Sequence[Result]  # a run, and its reruns with more repeats


def in_range(version: object, versions: SpecifierSet) -> bool:
    """2.4.0rc1, 2.4.0.dev1 and 2.4.0+cu121 all count as 2.4.0. What is no version is in none."""
    try:
        return Version(str(version)).base_version in versions
    except InvalidVersion:
        return False


def version_that_ran(result: Result, key: str | None = None) -> str | None:
    """The framework's, unless `key` names another fact. A log states it under its own name."""
    keys = [key] if key else ["framework_version", f"software.{result.spec.framework}"]
    # Software first: `python` is an option as well.
    places = (place for each in keys for place in (f"software.{each}", each))
    return next((str(value) for place in places for value in facts_named(result, place)), None)


def first_overlap(ranges: Sequence[SpecifierSet]) -> tuple[int, int, str] | None:
    """Two ranges that share a version, and that version."""
    for version in dict.fromkeys(_edges(ranges)):
        holders = [index for index, each in enumerate(ranges) if version in each]
        if len(holders) > 1:
            return holders[0], holders[1], version
    return None


def _edges(ranges: Sequence[SpecifierSet]) -> Iterator[str]:
    """Ranges that overlap do so at one of their ends, or just above one."""
    ends = [Version(end.version.removesuffix(".*")).release for each in ranges for end in each]
    above = [(*end[:at], end[at] + 1) for end in ends for at in range(len(end))]
    just_above = [(*end, 0, 0, 0, 1) for end in ends]
    return (".".join(map(str, release)) for release in (*ends, *above, (0,), *just_above))


@dataclass(frozen=True)
class Limit:
    kind: Literal["min", "max"]
    value: float | Mapping[SpecifierSet, float]
    version_of: str | None = None


@dataclass(frozen=True)
class Relative:
    """Against a baseline's runs or, without any, against the history."""

    runs: tuple[Result, ...] | None = None
    tolerance: float | None = None  # without one, the gate asks whether it is measurably worse
    may_differ: tuple[str, ...] = ()
    better: str | None = None
    since: str = ""  # the start of an id

    @functools.cached_property
    def _runs_by_key(self) -> dict[Key, list[Result]]:
        groups = defaultdict(list)
        for run in self.runs or ():
            groups[comparison_key(run, self.may_differ, settings=False)].append(run)
        return dict(groups)

    def comparable_runs(self, run: Result, metric: str) -> list[Result]:
        """Of the same work and hardware; and, where there are such, of its settings and code."""
        comparable = self._runs_by_key.get(comparison_key(run, self.may_differ, settings=False), [])
        comparable = [
            each for each in comparable if not mismatches(each, run, metric, self.may_differ)
        ]
        settings = comparison_key(run, self.may_differ)
        preferences: tuple[Callable[[Result], bool], ...] = (
            lambda old: comparison_key(old, self.may_differ) == settings,
            lambda old: all(each.section != "settings" for each in conflicts(old, run)),
            lambda old: software_key(old) == software_key(run),
            lambda old: not conflicts(old, run),
            lambda old: comparison_key(old) == comparison_key(run),
        )
        for prefers in preferences:
            comparable = list(filter(prefers, comparable)) or comparable
        return comparable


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
    runs: tuple[str, ...] = ()  # the run's id, and those of its reruns
    subject: str | None = None
    processes: int | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: str | None = None
    limit: float | None = None
    better: str | None = None  # the side of the limit that passes
    reference: float | None = None  # the baseline's or the history's level
    reference_run: str | None = None  # the last run of the history that has this level
    commit_range: str | None = None  # GOOD..BAD, from that run's commit to this one's
    bisect_command: str | None = None
    ruled_out: float | None = None  # by a pass without a tolerance: any worsening over this share
    first_slow_run: str | None = None  # where a slowdown in the history most likely began
    last_good_run: str | None = None  # the comparable run before that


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
