"""Running a suite's entries in turn, whatever becomes of each."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event, Listener, Progress
from trainmark.core.result import Result, SuiteInfo
from trainmark.core.source import code_digest, scripts_in
from trainmark.gates.judge import judge
from trainmark.gates.model import Outcome
from trainmark.launchers.ec2.provisioning import reuse_key
from trainmark.runner import Runner
from trainmark.runner.cloud import AfterRunError, sharing_instances, upload
from trainmark.runner.recorder import source_of
from trainmark.store import SUPERSEDED, Store, read_result
from trainmark.suites.conditions import TargetProbe
from trainmark.suites.entries import Suite, SuiteEntry

# Marks an entry's last run. Without it, a sweep may have been cut short.
_FINISHED = "finished-in-suite"

_SOURCE_NAMES = {
    "script": "script",
    "model_file": "model file",
    "commit": "commit",
    "hidden_arguments": "command",
    "env": "environment",
}

ByKey = dict[str, list[Result]]


def continue_latest(suite: Suite, store: Store, warn: Callable[[str], None]) -> tuple[ByKey, ByKey]:
    """The Results of its finished entries, and those of the others, which no longer count."""
    own = [
        result
        for result in store.results(warn, brief=True)
        if result.invocation and result.suite and result.suite.name == suite.name
    ]
    if not own:
        warn(
            f"No run of the suite {suite.name} is in {store.path}, so it starts from the beginning."
        )
        return {}, {}
    store.invocation = str(own[-1].invocation)
    own = [
        each
        for each in own
        if each.invocation == store.invocation and not store.is_marked(each.id, SUPERSEDED)
    ]
    by_key, targets = defaultdict(list), {entry.spec.label.get("target") for entry in suite.entries}
    for each in own:
        is_left_out = each.status == "ok" and each.labels.get("target") not in targets  # --target
        if each.suite and not is_left_out:
            by_key[each.suite.key].append(read_result(store.path / each.id))
    done = {
        entry.key: by_key.pop(entry.key)
        for entry in suite.entries
        if any(store.is_marked(result.id, _FINISHED) for result in by_key[entry.key])
        and all(result.status == "ok" for result in by_key[entry.key])
        and _has_same_code(entry, by_key[entry.key], warn)
    }
    # What is run again, or has left the file, stays stored but is no longer this command's.
    for result in (result for results in by_key.values() for result in results):
        store.mark(result.id, SUPERSEDED)
    dropped = {result.id for results in by_key.values() for result in results}
    for each in own:
        if each.id not in dropped:
            store.commands.add_run(each.id)
    return done, by_key


def _has_same_code(entry: SuiteEntry, results: list[Result], warn: Callable[[str], None]) -> bool:
    """Not `dirty`, which an edit to the suite file or to another entry's script also sets."""
    spec = entry.spec
    model = Path((getattr(spec, "model", None) or "").rpartition(":")[0]).expanduser()
    command = getattr(spec, "command", None)
    now = {
        **source_of(spec),
        "model_file": code_digest([model]) if model.suffix == ".py" else None,
        "script": code_digest(scripts_in(command)) if command else None,
    }
    # Under --commit, the work tree's files are not those that run.
    keys = _SOURCE_NAMES.keys() - ({"model_file", "script"} if spec.commit else set())
    for result, (key, name) in itertools.product(results, _SOURCE_NAMES.items()):
        if key in keys and (old := result.source.get(key)) != (new := now.get(key)):
            change = "has changed" if old and new else "cannot be compared with the earlier run's"
            warn(f"{entry.title} runs again: its {name} {change}.")
            return False
    return True


@dataclass
class EntryOutcome:
    """What came of an entry."""

    number: int
    entry: SuiteEntry
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why
    resumed: bool = False
    error: str | None = None  # of its upload


class Display(Protocol):
    def running(
        self, row: EntryOutcome, repeats: int
    ) -> contextlib.AbstractContextManager[Listener]: ...
    def ended(self, row: EntryOutcome, results: list[Result]) -> None: ...
    def warn(self, text: str) -> None: ...


class SuiteRun:
    def __init__(self, suite: Suite, store: Store, display: Display) -> None:
        self.rows: list[EntryOutcome] = []
        self.outcome: Outcome | None = None  # of the gates
        self._suite, self._store, self._display = suite, store, display

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows for result in row.results]

    def run(self, resume: bool) -> None:
        """Ctrl-C raises KeyboardInterrupt, and leaves the rows so far."""
        suite, store, warn = self._suite, self._store, self._display.warn
        target_probe = TargetProbe()

        def warn_of_progress(event: Event) -> None:
            if isinstance(event, Progress):
                warn(event.text)

        done, dropped = continue_latest(suite, store, warn) if resume else ({}, {})
        last_to_rent = {reuse_key(e.spec): e for e in suite.entries if e.spec.ec2}
        with sharing_instances(warn_of_progress) as instance_groups:
            for number, entry in enumerate(suite.entries, 1):
                row = EntryOutcome(
                    number, entry, done.get(entry.key, []), resumed=entry.key in done
                )
                self.rows.append(row)
                self._upload(row, [*row.results, *dropped.get(entry.key, [])])
                if name := entry.lacks_data:
                    row.skipped.append(f"It needs real data: --data {name}=DIR.")
                if row.skipped or row.resumed:
                    self._display.ended(row, row.results)
                else:
                    self._run_entry(row, target_probe)
                # A gate may yet ask for more processes on them.
                if (
                    entry.spec.ec2
                    and not suite.gates
                    and last_to_rent[reuse_key(entry.spec)] is entry
                ):
                    instance_groups.terminate(entry.spec)
            if suite.gates:
                self.outcome = judge(self.results, suite.gates, store, warn, self._rerun)

    def _run_entry(self, row: EntryOutcome, target_probe: TargetProbe) -> None:
        spec = row.entry.spec
        with self._attempt(row, spec.repeats) as runner:
            hosts, row.skipped = target_probe.admit(spec, row.entry.only, runner.listener)
            if hosts is not None:
                runner.run(hosts)
        if row.results:
            self._store.mark(row.results[-1].id, _FINISHED)

    def _rerun(self, result: Result, repeats: int) -> Result:
        """More processes of one Result's point, for a gate that cannot yet decide."""
        row = next(row for row in self.rows if result in row.results)
        with self._attempt(row, repeats) as runner:
            if row.resumed and row.entry.spec.ec2:
                raise RunError(
                    "It ran on the instances of an earlier command, so no repeats can be added. "
                    "Use --resume again to rerun it."
                )
            runner.run_again(result, repeats)
        return row.results[-1]

    @contextlib.contextmanager
    def _attempt(self, row: EntryOutcome, repeats: int) -> Iterator[Runner]:
        """The row gains the runner's Results, however that ends."""
        suite = SuiteInfo(name=self._suite.name, key=row.entry.key)
        runner = Runner(row.entry.spec, self._store, suite=suite)
        try:
            with self._display.running(row, repeats) as runner.listener:
                try:
                    yield runner
                except AfterRunError:
                    raise
                except (UsageError, RunError) as error:
                    runner.store_failure(str(error))
        except AfterRunError as error:
            row.error = str(error)
        finally:
            row.results += runner.results
        self._display.ended(row, runner.results)
        if any(result.status == "interrupted" for result in runner.results):
            raise KeyboardInterrupt

    def _upload(self, row: EntryOutcome, results: list[Result]) -> None:
        try:
            upload(row.entry.spec, results, self._store)
        except RunError as error:
            row.error = str(error)
