"""Running a suite's entries in turn, whatever becomes of each."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from trainmark.analysis.gates import Outcome
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.launch.link import Listener
from trainmark.results.store import Store, read_result
from trainmark.workflows.cloud import sharing_instances
from trainmark.workflows.gating import judge
from trainmark.workflows.running import run_spec
from trainmark.workflows.suites.conditions import Scout
from trainmark.workflows.suites.reading import Entry, Suite

# In the folder of an entry's last run. Without it, a sweep may have been cut short.
FINISHED_FILE = "finished-in-suite"

POINT_OPTIONS = ("host", "size", "device_index")


@dataclass
class Row:
    """What came of an entry."""

    number: int
    entry: Entry
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why
    resumed: bool = False
    error: str | None = None  # of what surrounds its runs, such as their upload


class Display(Protocol):
    def running(self, row: Row, repeats: int) -> contextlib.AbstractContextManager[Listener]: ...
    def ended(self, row: Row, results: list[Result]) -> None: ...
    def warn(self, text: str) -> None: ...


class SuiteRun:
    def __init__(self, suite: Suite, store: Store, display: Display) -> None:
        self.rows: list[Row] = []
        self.outcome: Outcome | None = None  # of the gates
        self._suite, self._store, self._display = suite, store, display

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows for result in row.results]

    def run(self, resume: bool) -> None:
        """Ctrl-C raises KeyboardInterrupt, and leaves the rows so far."""
        suite, warn, scout = self._suite, self._display.warn, Scout()
        done = _resume(suite, self._store, warn) if resume else {}
        with sharing_instances(lambda event: warn(event["text"])):
            for number, entry in enumerate(suite.entries, 1):
                row = Row(number, entry, done.get(entry.key, []), resumed=entry.key in done)
                self.rows.append(row)
                if name := entry.lacks_data:
                    row.skipped.append(f"It needs real data: --data {name}=DIR.")
                if row.skipped or row.resumed:
                    self._display.ended(row, row.results)
                else:
                    self._run_entry(row, scout)
            if suite.gates:
                self.outcome = judge(self.results, suite.gates, self._store, warn, self._again)

    def _run_entry(self, row: Row, scout: Scout) -> None:
        spec = row.entry.spec
        with self._attempt(row, spec.repeats) as show:
            hosts, row.skipped = scout.admit(spec, row.entry.only, show)
            if hosts is not None:
                run_spec(spec, self._store, show, {"host": hosts})
        if row.results and not row.error:
            (self._store.path / row.results[-1].id / FINISHED_FILE).touch()

    def _again(self, result: Result, repeats: int) -> Result:
        """More processes of one Result's point, for a gate that cannot yet decide."""
        row = next(row for row in self.rows if result in row.results)
        point = {key: result.requested[key] for key in POINT_OPTIONS if key in result.requested}
        with self._attempt(row, repeats) as show:
            run_spec(row.entry.spec, self._store, show, point | {"each": False, "repeats": repeats})
        return row.results[-1]

    @contextlib.contextmanager
    def _attempt(self, row: Row, repeats: int) -> Iterator[Listener]:
        """The row gains whatever is stored inside, however that ends."""
        store, earlier = self._store, len(self._store.begun)
        store.suite = {"name": self._suite.name, "key": row.entry.key}

        def stored() -> list[Result]:
            folders = [store.path / name for name in store.begun[earlier:]]
            return [read_result(folder) for folder in folders if folder.is_dir()]

        try:
            with self._display.running(row, repeats) as show:
                yield show
        except (UsageError, RunError) as error:
            if isinstance(error, RunError) and stored():
                row.error = str(error)
            else:  # stored, so that no gate passes over it
                folder = store.begin(row.entry.spec)
                folder.close()
                folder.write(dataclasses.replace(folder.blank, status="failed", error=str(error)))
        finally:
            # Hosts that run at once begin in any order.
            row.results += (found := sorted(stored(), key=lambda r: r.requested["host"]))
        self._display.ended(row, found)
        if any(result.status == "interrupted" for result in found):
            raise KeyboardInterrupt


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
        if any((store.path / result.id / FINISHED_FILE).exists() for result in by_key[entry.key])
        and all(result.status == "ok" for result in by_key[entry.key])
    }
    # What is run again, or has left the file, stays stored but is no longer this command's.
    for result in (result for results in by_key.values() for result in results):
        store.rewrite(dataclasses.replace(result, invocation=None))
    return done
