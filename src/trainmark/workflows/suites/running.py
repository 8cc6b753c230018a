"""Running a suite's entries in turn, whatever becomes of each."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec
from trainmark.launch.link import Listener
from trainmark.results.store import Store, read_result
from trainmark.workflows.running import run_spec
from trainmark.workflows.suites.conditions import Scout
from trainmark.workflows.suites.reading import Entry, Suite


@dataclass
class Outcome:
    entry: Entry
    results: list[Result] = field(default_factory=list)
    skipped: str | None = None  # why
    resumed: bool = False
    error: str | None = None  # of what surrounds its runs, such as their upload


class Display(Protocol):
    def running(self, number: int, entry: Entry) -> contextlib.AbstractContextManager[Listener]: ...
    def ended(self, number: int, outcome: Outcome) -> None: ...
    def warn(self, text: str) -> None: ...


class SuiteRun:
    def __init__(self, suite: Suite, store: Store, display: Display) -> None:
        self.outcomes: list[Outcome] = []
        self._suite, self._store, self._display = suite, store, display

    @property
    def results(self) -> list[Result]:
        return [result for outcome in self.outcomes for result in outcome.results]

    def run(self, resume: bool) -> None:
        """Ctrl-C raises KeyboardInterrupt, and leaves the outcomes so far."""
        done = _resume(self._suite, self._store, self._display.warn) if resume else {}
        scout = Scout()
        for number, entry in enumerate(self._suite.entries, 1):
            outcome = Outcome(entry, done.get(entry.key, []), resumed=entry.key in done)
            self.outcomes.append(outcome)
            if name := entry.lacks_data:
                outcome.skipped = f"It needs real data: --data {name}=DIR."
            elif not outcome.resumed:
                with self._display.running(number, entry) as show:
                    self._attempt(outcome, entry.spec, show, scout)
            self._report(number, outcome)

    def again(self, result: Result, repeats: int) -> Result:
        """More processes of one Result's point, for a gate that cannot yet decide."""
        number, outcome = next(
            (number, each) for number, each in enumerate(self.outcomes, 1) if result in each.results
        )
        points = _points(outcome.entry.spec, outcome.results)
        spec = next((p for p, first in points if _same_point(first, result)), outcome.entry.spec)
        spec = dataclasses.replace(spec, repeats=repeats)
        with self._display.running(number, dataclasses.replace(outcome.entry, spec=spec)) as show:
            self._attempt(outcome, spec, show)
        self._report(number, outcome)
        return outcome.results[-1]

    def _report(self, number: int, outcome: Outcome) -> None:
        self._display.ended(number, outcome)
        if any(result.status == "interrupted" for result in outcome.results):
            raise KeyboardInterrupt

    def _attempt(
        self, outcome: Outcome, spec: Spec, show: Listener, scout: Scout | None = None
    ) -> None:
        store = self._store
        store.suite = {"name": self._suite.name, "key": outcome.entry.key}
        earlier = len(store.begun)
        try:
            if scout and (reason := scout.reason_to_skip(spec, outcome.entry.only, show)):
                outcome.skipped = reason
            else:
                outcome.results += run_spec(spec, store, show)
        except (UsageError, RunError) as error:
            kept = [name for name in store.begun[earlier:] if (store.path / name).is_dir()]
            outcome.results += [read_result(store.path / name) for name in sorted(kept)]
            if isinstance(error, RunError) and kept:
                outcome.error = str(error)
            else:  # stored, so that no gate passes over it
                folder = store.begin(spec)
                folder.close()
                failed = dataclasses.replace(folder.blank, status="failed", error=str(error))
                folder.write(failed)
                outcome.results.append(failed)


def _resume(suite: Suite, store: Store, warn: Callable[[str], None]) -> dict[str, list[Result]]:
    """Continue this suite's latest command, and give the Results of its finished entries."""
    own = [
        result
        for result in store.results(warn, brief=True)
        if result.invocation and result.suite and result.suite["name"] == suite.name
    ]
    if not own:
        warn(f"No run of the suite {suite.name} is in {store.path}, so it starts afresh.")
        return {}
    store.invocation = str(own[-1].invocation)
    by_key = defaultdict(list)
    for each in own:
        if each.suite and each.invocation == store.invocation:
            by_key[each.suite["key"]].append(read_result(store.path / each.id))
    done = {
        entry.key: by_key.pop(entry.key)
        for entry in suite.entries
        if _is_whole(entry.spec, by_key.get(entry.key, []))
    }
    # What is run again, or has left the file, stays stored but is no longer this command's.
    for result in (result for results in by_key.values() for result in results):
        store.rewrite(dataclasses.replace(result, invocation=None))
    return done


def _is_whole(spec: Spec, results: list[Result]) -> bool:
    if not results or any(result.status != "ok" for result in results):
        return False
    turns = results[0].machine["devices_chosen"] if getattr(spec, "each_device", False) else 1
    return len(results) >= len(spec.points()) * turns
