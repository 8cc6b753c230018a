"""The store's runs, read from the newest back and only as far as is needed."""

import bisect
import dataclasses
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.result import Result, Source
from trainmark.core.source import git_ancestors
from trainmark.gates.model import Gate, Pool, Relative
from trainmark.results.comparable import (
    HARDWARE,
    belongs_in_history,
    comparison_key,
    conflicts,
    environment_key,
    length_key,
    narrowed,
    pooled,
)
from trainmark.stats.change_points import MAX_RUNS, MIN_RUNS
from trainmark.store import Store, read_result, read_verdicts
from trainmark.store.index import Index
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


def _pull_request(source: Source) -> Hashable:
    return source.target_branch and (source.target_branch, source.branch, source.pull_request)


def _base_branch(source: Source) -> str | None:
    return source.target_branch or source.default_branch


def _never_repeats(values: Sequence[Hashable]) -> bool:
    """Whether each value was replaced for good before it had a history."""
    lengths = [len(list(same)) for _, same in itertools.groupby(values)]
    return len(lengths) == len(set(values)) and max(lengths) < MIN_RUNS <= len(lengths)


def _setup(run: Result) -> object:
    """What the index keeps of a run: its keys without and with its settings."""
    keys = [comparison_key(run, settings=each) for each in (False, True)]
    return keys if belongs_in_history(run) else None


class History:
    def __init__(
        self,
        store: Store,
        stored: Sequence[Result] | None,
        judged: Sequence[Result],
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._warn = store, warn
        self._runs: dict[str, Result | None] = {run.id: run for run in stored or ()}
        self._given = None if stored is None else sorted(self._runs)
        self._setups = {run.id: json.dumps(_setup(run)) for run in stored or ()}
        self._index: Index | None = None
        self._judged = {result.id for result in judged}
        self._facts: dict[Hashable, dict[str, Hashable]] = {}
        self._git_ancestors = functools.cache(git_ancestors)
        self._failures = functools.cache(self._failed_metrics)

    def save_index(self) -> None:
        if self._index:
            self._index.save()

    def before(self, gate: Gate, rule: Relative, pool: Pool) -> tuple[list[Pool], list[Pool]]:
        """Earlier comparable runs that the gate matches, oldest first: unfailed, and failed."""
        run, found, failed = pool[0], list[Result](), list[Result]()
        for name, old in self._earlier(gate, rule, run):
            if not self._is_ancestor(old, run):
                continue
            if any(each.section == "settings" for each in conflicts(old, run, rule.may_differ)):
                continue
            (failed if gate.metric in self._failures(name) else found).append(old)
            if len(found) == MAX_RUNS:
                break
        pools = pooled(found)
        environments = [environment_key(each[0]) for each in pools]
        others = set(environments) - _lineage(environments, environment_key(run))
        if sum(each not in others for each in environments) < MIN_RUNS:
            others.clear()

        def own(pools: Sequence[Pool]) -> list[Pool]:
            return [each for each in pools if environment_key(each[0]) not in others]

        return own(pools), own(pooled(failed[:MAX_RUNS]))

    def lost_to_shallow_clone(self, gate: Gate, rule: Relative, run: Result) -> int:
        """How many runs may be the real history of a branch that started after them."""
        now, base = run.source, _base_branch(run.source)
        is_default = base and now.branch == base and not now.target_branch
        if now.commit is None or is_default or self._ancestors(now)[1]:
            return 0
        unknown, of_base, is_oldest_unknown = 0, 0, False
        for _, old in itertools.islice(self._earlier(gate, rule, run), MAX_RUNS):
            if old.source.target_branch or (old.source.dirty and not now.dirty):
                continue
            is_oldest_unknown = not self._is_ancestor(old, run)
            unknown += is_oldest_unknown
            of_base += bool(base and old.source.branch == base)
            if of_base == MIN_RUNS:
                return 0
        return unknown if is_oldest_unknown and unknown >= MIN_RUNS else 0

    def left_out(self, gate: Gate, rule: Relative, run: Result, used: set[str]) -> tuple[str, bool]:
        """Why similar runs are not in a short history, and whether it can never grow."""

        def facts(result: Result) -> dict[str, Hashable]:
            return self._compared_facts(result, gate.metric, rule.may_differ)

        others = {
            "command",
            *HARDWARE,
        }  # which tell apart benchmarks and machines that share a store
        similar = dataclasses.replace(rule, may_differ=(*rule.may_differ, *sorted(others)))
        groups, own = defaultdict(list), facts(run).items()
        for _, old in itertools.islice(self._earlier(gate, similar, run, settings=False), MAX_RUNS):
            if old.id not in used:
                groups[tuple(sorted({name for name, _ in facts(old).items() ^ own}))].append(old)
        why = ""
        if count := sum(not self._is_ancestor(old, run) for old in groups.pop((), [])):
            why = f" Left out: {count} run(s) of other branches, pull requests or uncommitted code."
        if not groups:
            return why, False
        names = min(groups, key=lambda each: (len(others & {*each}), len(each), -len(groups[each])))
        runs = groups[names]
        why += f" Left out: {len(runs)} run(s) that differ in {', '.join(names)}."
        commands = {old.invocation or old.id: tuple(map(facts(old).get, names)) for old in runs}
        never = not (used or others & {*names}) and _never_repeats([*commands.values()])
        if never:
            why += " That changes every time, so a history can never form."
        allowed = dict.fromkeys([*rule.may_differ, *(name.partition(".")[0] for name in names)])
        return f"{why} To count them, give the gate `may_differ: [{', '.join(allowed)}]`.", never

    def _compared_facts(
        self, run: Result, metric: str, may_differ: tuple[str, ...]
    ) -> dict[str, Hashable]:
        """What must match within a history, with each variable under its own name."""
        if (key := (run.id, metric, may_differ)) not in self._facts:
            facts = dict(comparison_key(run, may_differ) + length_key(run, metric, may_differ))
            if facts.pop("env", None):
                variables = {**run.spec.get("env", {}), **run.source.env}
                facts |= {f"env.{name}": value for name, value in variables.items()}
            self._facts[key] = facts
        return self._facts[key]

    def _is_ancestor(self, old: Result, run: Result) -> bool:
        """Whether the run's code descends from the old one's, as far as either records its own."""
        before, now = old.source, run.source
        if _pull_request(before) not in (None, _pull_request(now)):  # a fork has its own `main`
            return False
        if before.commit is None or now.commit is None:
            return True
        if before.dirty and not now.dirty:  # those edits may never be committed
            return False
        ancestors, is_whole = self._ancestors(now)
        branches = {now.target_branch or now.branch, _base_branch(now) or now.branch}
        is_related = bool(before.target_branch) or before.branch in branches
        return before.commit in ancestors or (not is_whole and is_related)

    def _ancestors(self, source: Source) -> tuple[frozenset[str], bool]:
        return self._git_ancestors(source.commit, (Path(source.directory or ""), Path()))

    def _earlier(
        self, gate: Gate, rule: Relative, run: Result, settings: bool = True
    ) -> Iterator[tuple[str, Result]]:
        """Newest first: the runs of earlier commands with this one's key, that the gate matches."""

        @functools.cache
        def key(setup: str) -> object:
            keys = json.loads(setup)
            return keys and narrowed(keys[settings], rule.may_differ)

        own = comparison_key(run, rule.may_differ, settings)
        wanted = tuple(json.loads(json.dumps(own)))
        for name, setup in self._setups_between(rule.since, run.id):
            if key(setup) != wanted:
                continue
            if name not in self._runs:
                self._runs[name] = _readable(self._store, name, self._warn)
            if old := self._runs[name]:
                is_beside = old.id in self._judged and old.invocation == (run.invocation or False)
                if not is_beside and not gate.unmet(old):
                    yield name, old

    def _setups_between(self, first: str, end: str) -> Iterator[tuple[str, str]]:
        """Newest first. A folder is looked at once, however many gates ask."""
        if (names := self._given) is None:
            self._index = self._index or Index(self._store, "setups", _setup, self._warn)
            names = self._index.names
        setups = self._setups
        names = names[slice(*(bisect.bisect_left(names, edge) for edge in (first, end)))]
        for stop in range(len(names), 0, -MAX_RUNS):
            batch = names[max(stop - MAX_RUNS, 0) : stop][::-1]
            if self._index and (unseen := [name for name in batch if name not in setups]):
                setups |= dict.fromkeys(unseen, "null") | dict(self._index.summaries(unseen))
            yield from zip(batch, map(setups.__getitem__, batch), strict=True)

    def _failed_metrics(self, name: str) -> set[str]:
        verdicts = read_verdicts(self._store.path / name)
        return {str(each.metric) for each in verdicts if each.verdict == "fail"}
