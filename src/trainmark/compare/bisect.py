"""The first slow commit of a range, by A/B comparisons between commits."""

import dataclasses
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainmark.compare.comparison import Comparison, Question, without_figures
from trainmark.compare.pairs import OUT_OF_TIME, compare_setups
from trainmark.core.errors import UsageError
from trainmark.core.events import ignore_event
from trainmark.core.git import Repository
from trainmark.runner.checkout import repository_of
from trainmark.runner.cloud import sharing_instances
from trainmark.spec.base import Spec
from trainmark.stats.estimates import ERROR_RATE, Estimate
from trainmark.store import Store

# An old and a new commit, and seconds for a verdict. With None, it runs a single pair.
Compare = Callable[[str, str, float | None], Comparison]

ONE_PAIR = 1e-9  # as a budget, since the first pair always runs
STEP_ALPHA = 0.025  # a wrong step costs only time, since the answer is confirmed afresh


@dataclass(frozen=True)
class Skipped:
    commit: str
    reason: str


@dataclass(frozen=True)
class Bisection:
    verdict: Literal["found", "no_slowdown", "inconclusive", "error"]
    reason: str
    first_bad_commit: str | None = None
    subject: str | None = None  # the first line of its message
    candidates: list[str] = field(default_factory=list)  # oldest first, where none can be named
    comparison: Comparison | None = None  # that the verdict rests on
    skipped: list[Skipped] = field(default_factory=list)
    was_interrupted: bool = False  # not in the JSON

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self) | {
            "comparison": self.comparison and self.comparison.to_dict()
        }
        del data["was_interrupted"]
        return data


def bisect_commits(
    spec: Spec,
    good: str,
    bad: str,
    question: Question,
    budget: float,
    store: Store,
    print_progress: Callable[[str], None],
) -> Bisection:
    """`budget` is in seconds, for the whole search."""
    if spec.commit:
        raise UsageError("bisect chooses the commits, so drop --commit.")
    repository = repository_of(spec)
    good, bad = repository.resolve(good), repository.resolve(bad)
    if good == bad:
        raise UsageError(f"GOOD and BAD are the same commit, {good:.10}.")

    def compare(old: str, new: str, seconds: float | None) -> Comparison:
        print_progress(f"Comparing {old:.10} (A) with {new:.10} (B): {repository.subject(new)}")
        a, b = (dataclasses.replace(spec, commit=each) for each in (old, new))
        return compare_setups(a, b, question, seconds or ONE_PAIR, store, print_progress)

    deadline = time.monotonic() + budget
    with sharing_instances(ignore_event):
        return Search(repository, compare, question, lambda: deadline - time.monotonic()).run(
            good, bad
        )


class _OutOfTimeError(Exception):
    pass


class Search:
    def __init__(
        self,
        repository: Repository,
        compare: Compare,
        question: Question,
        seconds_left: Callable[[], float],
    ) -> None:
        self._repository, self._compare_commits = repository, compare
        self._question, self._seconds_left = question, seconds_left
        self._tolerance = -math.log1p(-question.tolerance)
        self._skipped: dict[str, str] = {}
        self._slowdowns: dict[tuple[str, str], list[float]] = defaultdict(list)  # logs, by pair
        self._candidates: list[str] = []  # as far as the search has come
        self._has_run = False

    def run(self, good: str, bad: str) -> Bisection:
        path = self._repository.path(good, bad)
        self._candidates = self._repository.between(good, bad)
        try:
            found = self._search(path)
        except (_OutOfTimeError, KeyboardInterrupt) as error:
            is_interrupted = isinstance(error, KeyboardInterrupt)
            reason = "It was interrupted." if is_interrupted else OUT_OF_TIME
            found = Bisection(
                "inconclusive", reason, candidates=self._candidates, was_interrupted=is_interrupted
            )
        return dataclasses.replace(found, skipped=[Skipped(*s) for s in self._skipped.items()])

    def _search(self, path: list[str]) -> Bisection:
        ends = self._verdict(path[0], path[-1])
        names = f"{path[0]:.10} (A) and {path[-1]:.10} (B)"
        if ends.verdict == "pass":
            return Bisection("no_slowdown", f"Of {names}, {ends.reason}", comparison=ends)
        if ends.verdict != "fail":
            return Bisection(ends.verdict, f"Comparing {names}: {ends.reason}", comparison=ends)
        low, high = self._narrow(path, ends)
        step = ends if high - low == len(path) - 1 else self._verdict(path[low], path[high])
        before, after = path[: low + 1], path[high:]
        if step.verdict == "pass":  # a step went wrong, or small slowdowns added up
            reason = "The range is slower, but no single commit is by more than the tolerance."
            self._candidates = self._repository.between(path[0], path[-1])
            unknown = Bisection("inconclusive", reason, comparison=ends)
            return self._first_slowdown_in(before, after) or unknown
        # A large slowdown may have drawn the search past an earlier, smaller one.
        seems_slow = statistics.fmean(self._slowdowns[path[0], path[low]] or [0]) > self._tolerance
        if seems_slow and (earlier := self._first_slowdown_in(before)):
            return earlier
        if step.verdict == "fail" and high - low == 1:
            return self._within_merge(path[low], path[high], step)
        reason = (
            "The slowdown is next to commits that cannot run."
            if step.verdict == "fail"
            else f"It could not be confirmed: {step.reason}"
        )
        return Bisection("inconclusive", reason, candidates=self._candidates, comparison=step)

    def _first_slowdown_in(self, *paths: list[str]) -> Bisection | None:
        """That of the first path which has a slow commit, whether or not it can be named."""
        candidates = self._candidates
        for path in paths:
            found = self._search(path) if len(path) > 1 else None
            if found and (found.first_bad_commit or found.candidates):
                return found
            self._candidates = candidates
        return None

    def _narrow(self, path: list[str], ends: Comparison) -> tuple[int, int]:
        """Two places in the path, between which no commit can run."""
        low, high = 0, len(path) - 1
        while True:
            self._candidates = self._repository.between(path[low], path[high])
            if not (left := [at for at in range(low + 1, high) if path[at] not in self._skipped]):
                return low, high
            middle = min(left, key=lambda at: abs(2 * at - low - high))
            if (is_slow := self._is_slow(path[0], path[middle], ends)) is not None:
                low, high = (low, middle) if is_slow else (middle, high)

    def _is_slow(self, good: str, commit: str, ends: Comparison) -> bool | None:
        """Pairs run until it is clearly slower than the good end, or faster than the bad one."""
        whole, pair_margin = _slowdown(ends), _margin_of_one_pair(ends)
        values = self._slowdowns[good, commit]
        for count in itertools.count(1):
            if len(values) < count:
                if (found := self._compare(good, commit, None)).verdict == "error":
                    self._skipped[commit] = found.reason
                    break
                values.append(_slowdown(found))
            mean, margin = statistics.fmean(values[:count]), pair_margin / math.sqrt(count)
            if mean > max(margin, self._tolerance):
                return True
            if mean + margin < whole and mean <= max(whole / 2, self._tolerance):
                return False
        return None

    def _within_merge(self, parent: str, commit: str, step: Comparison) -> Bisection:
        """The commit that is slower than its parent or, for a merge, the cause on its branch."""
        repository, reason = self._repository, "It is slower than its parent."
        for other in repository.parents(commit):
            if not (base := repository.merge_base(parent, other)) or base == other:
                continue
            branch = repository.path(base, other)
            try:
                inner = self._search(branch)
            except _OutOfTimeError:
                inner = Bisection("inconclusive", OUT_OF_TIME)
            if inner.first_bad_commit:
                return dataclasses.replace(inner, reason=f"{inner.reason} {commit:.10} merged it.")
            if inner.verdict != "no_slowdown":
                reason = f"The merge {commit:.10} is slower than its parent. On its branch: "
                return Bisection(
                    "inconclusive",
                    reason + inner.reason,
                    candidates=inner.candidates or repository.between(parent, commit),
                    comparison=step,
                )
            reason = "This merge is slower than its parent, although the merged branch is not."
        return Bisection("found", reason, commit, repository.subject(commit), comparison=step)

    def _verdict(self, old: str, new: str) -> Comparison:
        """With half of the time that is left, so that a close call cannot use it all."""
        found = self._compare(old, new, self._seconds_left() / 2)
        share = (
            "One comparison may use half of the time that is left, and another pair would not "
            "fit in that. Give a larger --budget."
        )
        return dataclasses.replace(found, reason=found.reason.replace(OUT_OF_TIME, share))

    def _compare(self, old: str, new: str, seconds: float | None) -> Comparison:
        if self._has_run and (seconds or self._seconds_left()) <= 0:
            raise _OutOfTimeError
        try:
            found = self._compare_commits(old, new, seconds)
        except UsageError as error:
            if not self._has_run:  # after that, the options are known to be good
                raise
            return without_figures([], [], self._question, "error", str(error))
        self._has_run = True
        if found.was_interrupted:
            raise KeyboardInterrupt
        return found


def _slowdown(found: Comparison) -> float:
    assert found.ratio.value
    return -math.log(found.ratio.value)


def _margin_of_one_pair(found: Comparison) -> float:
    """From the interval of a verdict, which leaves out about a tenth of the error rate."""
    assert found.pairs
    assert found.ratio.high
    unit = Estimate(0, 1, found.pairs - 1)
    error = (math.log(found.ratio.high) + _slowdown(found)) / unit.margin(ERROR_RATE / 10)
    return error * math.sqrt(found.pairs) * unit.margin(STEP_ALPHA)
