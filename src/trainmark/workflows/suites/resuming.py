"""What a suite's latest command has finished."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from trainmark.core.result import Result
from trainmark.results.store import Store, read_result
from trainmark.workflows.suites.entries import Suite

# In the folder of an entry's last run. Without it, a sweep may have been cut short.
_FINISHED_FILE = "finished-in-suite"

ByKey = dict[str, list[Result]]


def mark_finished(results: list[Result], store: Store) -> None:
    (store.path / results[-1].id / _FINISHED_FILE).touch()


def continue_latest(suite: Suite, store: Store, warn: Callable[[str], None]) -> tuple[ByKey, ByKey]:
    """The Results of its finished entries, and those of the others, which no longer count."""
    own = [
        result
        for result in store.results(warn, brief=True)
        if result.invocation and result.suite and result.suite["name"] == suite.name
    ]
    if not own:
        warn(f"No run of the suite {suite.name} is in {store.path}, so it starts afresh.")
        return {}, {}
    store.invocation = str(own[-1].invocation)
    by_key, targets = defaultdict(list), {entry.spec.label.get("target") for entry in suite.entries}
    for each in own:
        is_left_out = each.status == "ok" and each.labels.get("target") not in targets  # --target
        if each.suite and each.invocation == store.invocation and not is_left_out:
            by_key[each.suite["key"]].append(read_result(store.path / each.id))
    done = {
        entry.key: by_key.pop(entry.key)
        for entry in suite.entries
        if any((store.path / result.id / _FINISHED_FILE).exists() for result in by_key[entry.key])
        and all(result.status == "ok" for result in by_key[entry.key])
    }
    # What is run again, or has left the file, stays stored but is no longer this command's.
    for result in (result for results in by_key.values() for result in results):
        store.rewrite(dataclasses.replace(result, invocation=None))
    dropped = {result.id for results in by_key.values() for result in results}
    for each in own:
        if each.invocation == store.invocation and each.id not in dropped:
            store.commands.add_run(each.id)
    return done, by_key
