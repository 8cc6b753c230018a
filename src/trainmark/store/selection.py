"""Which stored runs a user means."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.store import RESULT_FILE, SUPERSEDED, Store, read_result, read_results
from trainmark.store.commands import NAME_THE_RUNS

RUNS_HELP = "Ids or parts of them, latest, paths, or filters such as model=resnet50."

_SECTIONS = ("labels", "spec", "machine", "software", "data", "settings", "model", "source")
_OWN_FIELDS = ("id", "benchmark", "status", "invocation")
_ALIASES = {"label": "labels", "host": "machine.hostname", "gpu": "machine.gpu.name"}


class StoredRun(NamedTuple):
    result: Result
    folder: Path | None  # None for a Result in a JSON file


def facts_named(result: Result, key: str) -> list[Any]:
    """Every value that a key has, in labels, Spec, machine and software.

    `machine.gpu.name` or `labels.model` looks in one place only.
    """
    first, dot, rest = key.partition(".")
    found = [getattr(result, key)] if key in _OWN_FIELDS else []
    found += [getattr(result, name)[key] for name in _SECTIONS if key in getattr(result, name)]
    if first in _ALIASES and (first == "label") == bool(dot):
        first, dot, rest = (_ALIASES[first] + dot + rest).partition(".")
    if dot and first in _SECTIONS:
        value = getattr(result, first)
        for part in [rest] if rest in value else rest.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        found.append(value)
    return [value for value in found if value is not None]


def has_fact(result: Result, key: str, wanted: str) -> bool:
    """Whether any value of the key is what the user typed, whatever its letter case."""
    return _includes(facts_named(result, key), key, wanted)


def _includes(values: list[Any], key: str, wanted: str) -> bool:
    wanted = wanted.strip().lower()
    if key.rpartition(".")[2] == "commit" and re.fullmatch(r"[0-9a-f]{7,}", wanted):
        return any(str(value).lower().startswith(wanted) for value in values)  # git's short form
    return any(_is(value, wanted) for value in values)


def _is(value: Any, wanted: str) -> bool:
    if isinstance(value, bool):
        return wanted in (("true", "yes", "on") if value else ("false", "no", "off"))
    if isinstance(value, int | float):
        try:
            return float(wanted) == value
        except ValueError:
            return False
    if isinstance(value, list):
        return any(_is(item, wanted) for item in value)
    return str(value).lower() == wanted


def select_runs(store: Store, names: Sequence[str], warn: Callable[[str], None]) -> list[StoredRun]:
    """Oldest first. Filters narrow the runs that are named or, if none is, the whole store."""
    filters = list(filter(is_filter, names))
    named = [run for name in names if name not in filters for run in _named(store, name, warn)]
    found = (
        sorted({run.result.id: run for run in named}.values(), key=lambda run: run.result.id)
        if len(filters) < len(names)
        else _stored(store, warn, matching_names(store, filters, warn) if filters else None)
    )
    pairs = [name.split("=", 1) for name in filters]
    chosen = [run for run in found if all(has_fact(run.result, *pair) for pair in pairs)]
    if names and not chosen:
        raise UsageError(f"No run matches {' '.join(names)}.")
    return chosen


def is_filter(name: str) -> bool:
    return bool(re.match(r"[\w.-]+=", name)) and not Path(name).exists()


def matching_names(store: Store, filters: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """The folders whose runs match every filter, oldest first. UsageError if there are none."""
    from trainmark.store.index import Index  # late, since most commands need no SQLite

    pairs = [each.split("=", 1) for each in filters]
    keys = sorted({key for key, _ in pairs})

    @functools.cache
    def matches(summary: str) -> bool:
        facts = json.loads(summary)
        return all(_includes(facts[key], key, wanted) for key, wanted in pairs)

    index = Index(store, f"facts {keys}", lambda run: {k: facts_named(run, k) for k in keys}, warn)
    names = [name for name, summary in index.summaries(index.names) if matches(summary)]
    index.save()
    if not names:
        raise UsageError(f"No run matches {' '.join(filters)}.")
    return names


def _stored(
    store: Store, warn: Callable[[str], None], names: list[str] | None = None
) -> Iterator[StoredRun]:
    for name, result in store.named_results(warn, names=names):
        yield StoredRun(result, store.path / name)


def _named(store: Store, name: str, warn: Callable[[str], None]) -> list[StoredRun]:
    path = Path(name)
    if path.is_file() and path.name != RESULT_FILE:
        return [StoredRun(result, None) for result in read_results(path)]
    if path.is_dir() and not (path / RESULT_FILE).exists():
        if not (runs := list(_stored(Store(path), warn))):
            raise UsageError(f"There are no runs in {path}.")
        return runs
    folder = store.find(name)
    return [StoredRun(read_result(folder), folder)]


def of_last_command(store: Store, warn: Callable[[str], None]) -> list[Result]:
    """The runs of the caller's last command. RunError if they are not all there to be judged."""
    stored = functools.cache(store.ids)
    ids = store.commands.last_runs(stored, warn)
    return _newest_invocation(store, stored(), warn) if ids is None else read_runs(store, ids, warn)


def read_runs(store: Store, ids: Sequence[str], warn: Callable[[str], None]) -> list[Result]:
    results = []
    for name in ids:
        try:
            results.append(read_result(store.path / name))
        except UsageError as error:
            warn(str(error))
            raise RunError(f"One of the last command's runs, {name}, cannot be read.") from None
    return results


def _newest_invocation(store: Store, ids: list[str], warn: Callable[[str], None]) -> list[Result]:
    """For a store without a command log, such as a copy of an upload."""
    if not ids:
        raise RunError(f"There are no runs in {store.path}.")
    if any(file.name > f".refused-{ids[-1]}" for file in store.path.glob(".refused-*")):
        raise RunError(f"The last command for {store.path} ended in an error.")
    (newest,) = read_runs(store, ids[-1:], warn)
    start = newest.invocation or newest.id  # an invocation's id is its start
    runs = read_runs(store, [name for name in ids[:-1] if name[:19] >= start[:19]], warn)
    if any(run.id > start and run.invocation not in (start, None) for run in runs):
        raise RunError(f"The last commands in {store.path} overlapped. {NAME_THE_RUNS}")
    runs = [run for run in runs if not store.is_marked(run.id, SUPERSEDED)]
    return [*(run for run in runs if run.invocation == start), newest]
