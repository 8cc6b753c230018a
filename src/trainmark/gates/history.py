"""The store's runs, read from the newest back and only as far as is needed."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.source import git_ancestors
from trainmark.gates.model import Gate, Relative
from trainmark.gates.rules import Pool
from trainmark.results.comparable import (
    Key,
    belongs_in_history,
    comparison_key,
    conflicts,
    environment_key,
    pooled,
)
from trainmark.stats.change_points import MAX_RUNS, MIN_RUNS
from trainmark.store import Store, read_result, read_verdicts
from trainmark.store.selection import of_last_command, select_runs


def chosen_runs(store: Store, names: Sequence[str], warn: Callable[[str], None]) -> list[Result]:
    """Those that are named or, if none is, those of the caller's last command."""
    if names:
        return [run.result for run in select_runs(store, names, warn)]
    return of_last_command(store, warn)


def _readable(store: Store, name: str, warn: Callable[[str], None]) -> Result | None:
    try:
        return read_result(f"{store.path}/{name}")
    except UsageError as error:
        warn(str(error))
        return None


def _lineage(environments: Sequence[Hashable], own: Hashable) -> set[Hashable]:
    """An image and those that it replaced, but none that ran side by side with another."""
    periods = defaultdict(list)
    for environment, period in itertools.groupby(
        range(len(environments)), environments.__getitem__
    ):
        periods[environment].append(list(period))
    places = {environment: _without_reruns(each) for environment, each in periods.items()}
    lasting = [at for at in places.values() if len(at) >= MIN_RUNS]
    kept, start = {own}, places.get(own, [len(environments)])[0]
    for environment, at in sorted(places.items(), key=lambda item: -item[1][-1]):
        overlaps = any(
            at is not other and at[0] < other[-1] and other[0] < at[-1] for other in lasting
        )
        if at[-1] < start and not overlaps:
            kept.add(environment)
            start = at[0]
    return kept


def _without_reruns(periods: list[list[int]]) -> list[int]:
    """A few more runs of an old image do not put it side by side with its successor."""
    longest, every = max(periods, key=len), list(itertools.chain(*periods))
    return longest if len(longest) >= MIN_RUNS > len(every) - len(longest) else every


class History:
    def __init__(
        self,
        store: Store,
        stored: Sequence[Result] | None,
        judged: Sequence[Result],
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._warn = store, warn
        self._runs = {run.id: run for run in stored or ()}
        self._names = functools.cache(store.ids if stored is None else lambda: sorted(self._runs))
        self._judged = {result.id for result in judged}
        self._keys: dict[tuple[str, ...], dict[str, Key | None]] = defaultdict(dict)
        self._ancestors = functools.cache(git_ancestors)
        self._failures = functools.cache(self._failed_metrics)

    def before(self, gate: Gate, rule: Relative, pool: Pool) -> list[Pool]:
        """Earlier comparable runs that the gate matches and that no gate failed, oldest first."""
        run, found = pool[0], list[Result]()
        for name, old in self._comparable(run, rule):
            is_beside = old.id in self._judged and old.invocation == (run.invocation or False)
            if is_beside or gate.unmet(old) or not self._is_ancestor(old, run):
                continue
            if any(each.section == "settings" for each in conflicts(old, run, rule.may_differ)):
                continue
            if gate.metric not in self._failures(name):
                found.append(old)
            if len(found) == MAX_RUNS:
                break
        pools = pooled(found)
        kept = _lineage([environment_key(each[0]) for each in pools], environment_key(run))
        own: list[Pool] = [each for each in pools if environment_key(each[0]) in kept]
        return own if len(own) >= MIN_RUNS else list(pools)

    def _is_ancestor(self, old: Result, run: Result) -> bool:
        """Whether the run's code descends from the old one's, as far as either records its own."""
        before, now = old.source, run.source
        if before.commit is None or now.commit is None:
            return True
        if before.dirty and not now.dirty:  # those edits may never be committed
            return False
        folders = Path(now.directory or ""), Path()
        ancestors, is_whole = self._ancestors(now.commit, folders)
        branches = {now.branch, now.target_branch or now.branch}
        return before.commit in ancestors or (not is_whole and before.branch in branches)

    def _comparable(self, run: Result, rule: Relative) -> Iterator[tuple[str, Result]]:
        names, wanted = self._names(), comparison_key(run, rule.may_differ)
        span = slice(*(bisect.bisect_left(names, edge) for edge in (rule.since, run.id)))
        keys = self._keys[rule.may_differ]
        for name in reversed(names[span]):
            if keys.get(name, wanted) != wanted:
                continue
            old = self._runs.get(name) or _readable(self._store, name, self._warn)
            if name not in keys:
                keys[name] = (
                    comparison_key(old, rule.may_differ)
                    if old and belongs_in_history(old)
                    else None
                )
            if old and keys[name] == wanted:
                self._runs[name] = old  # holding the others too would cost more than reading
                yield name, old

    def _failed_metrics(self, name: str) -> set[str]:
        verdicts = read_verdicts(self._store.path / name)
        return {str(each.metric) for each in verdicts if each.verdict == "fail"}
