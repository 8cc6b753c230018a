"""Running a suite's entries in turn, whatever becomes of each."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trainmark.analysis.gates import Outcome
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.launch.ec2.renting import shape
from trainmark.launch.link import Listener
from trainmark.results.store import Store, read_result
from trainmark.workflows.cloud import AfterRunError, sharing_instances, upload
from trainmark.workflows.gating import judge
from trainmark.workflows.running import run_spec
from trainmark.workflows.suites.conditions import Scout
from trainmark.workflows.suites.entries import Entry, Suite
from trainmark.workflows.suites.resuming import continue_latest, mark_finished

POINT_OPTIONS = ("host", "size", "device_index")


@dataclass
class Row:
    """What came of an entry."""

    number: int
    entry: Entry
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why
    resumed: bool = False
    error: str | None = None  # of its upload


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
        suite, store, warn, scout = self._suite, self._store, self._display.warn, Scout()
        done, dropped = continue_latest(suite, store, warn) if resume else ({}, {})
        last_to_rent = {shape(e.spec): e for e in suite.entries if e.spec.ec2}
        with sharing_instances(lambda event: warn(event["text"])) as rentals:
            for number, entry in enumerate(suite.entries, 1):
                row = Row(number, entry, done.get(entry.key, []), resumed=entry.key in done)
                self.rows.append(row)
                self._upload(row, [*row.results, *dropped.get(entry.key, [])])
                if name := entry.lacks_data:
                    row.skipped.append(f"It needs real data: --data {name}=DIR.")
                if row.skipped or row.resumed:
                    self._display.ended(row, row.results)
                else:
                    self._run_entry(row, scout)
                # A gate may yet ask for more processes on them.
                if entry.spec.ec2 and not suite.gates and last_to_rent[shape(entry.spec)] is entry:
                    rentals.give_back(entry.spec)
            if suite.gates:
                self.outcome = judge(self.results, suite.gates, store, warn, self._again)

    def _run_entry(self, row: Row, scout: Scout) -> None:
        spec = row.entry.spec
        with self._attempt(row, spec.repeats) as show:
            hosts, row.skipped = scout.admit(spec, row.entry.only, show)
            if hosts is not None:
                run_spec(spec, self._store, show, {"host": hosts} if hosts else None)
        if row.results:
            mark_finished(row.results, self._store)

    def _again(self, result: Result, repeats: int) -> Result:
        """More processes of one Result's point, for a gate that cannot yet decide."""
        row = next(row for row in self.rows if result in row.results)
        point = {key: result.requested[key] for key in POINT_OPTIONS if key in result.requested}
        with self._attempt(row, repeats) as show:
            if row.resumed and row.entry.spec.ec2:
                raise RunError(
                    "It ran on the instances of an earlier command, so no process can be added. "
                    "Another --resume runs it anew."
                )
            run_spec(row.entry.spec, self._store, show, point | {"each": False, "repeats": repeats})
        return row.results[-1]

    @contextlib.contextmanager
    def _attempt(self, row: Row, repeats: int) -> Iterator[Listener]:
        """The row gains whatever is stored inside, however that ends."""
        store, earlier = self._store, len(self._store.begun)
        store.suite = {"name": self._suite.name, "key": row.entry.key}
        try:
            with self._display.running(row, repeats) as show:
                yield show
        except AfterRunError as error:
            row.error = str(error)
        except (UsageError, RunError) as error:  # stored, so that no gate passes over it
            folder = store.begin(row.entry.spec)
            folder.close()
            folder.write(dataclasses.replace(folder.blank, status="failed", error=str(error)))
            self._upload(row, [folder.blank])
        finally:
            folders = filter(Path.is_dir, (store.path / name for name in store.begun[earlier:]))
            # Hosts that run at once begin in any order.
            found = sorted(map(read_result, folders), key=lambda r: r.requested["host"])
            row.results += found
        self._display.ended(row, found)
        if any(result.status == "interrupted" for result in found):
            raise KeyboardInterrupt

    def _upload(self, row: Row, results: list[Result]) -> None:
        try:
            upload(row.entry.spec, [result.id for result in results], self._store)
        except RunError as error:
            row.error = str(error)
