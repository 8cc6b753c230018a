"""One run in progress: its events without their secrets, and its folder in the store."""

import dataclasses
import os
import sys
from datetime import datetime, timezone
from pathlib import Path

from trainmark.core.errors import RunError
from trainmark.core.events import Block, Event, Facts, Failure, Note, Output, RunCreated, of_type
from trainmark.core.result import Options, Result, Source, SuiteInfo
from trainmark.core.secrets import (
    RECORDED_VARIABLES,
    Redactor,
    digest_of,
    hidden_arguments,
    hidden_in_urls,
)
from trainmark.core.source import git_facts
from trainmark.results.finalize import finalize
from trainmark.runner.checkout import commit_facts
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.store import Store, new_id

_LONGEST_HELD_LINE = 2**16


class Recorder:
    """Without a store, it keeps the events in memory alone."""

    def __init__(
        self, spec: Spec, plan: Plan, store: Store | None, suite: SuiteInfo | None = None
    ) -> None:
        self.plan = plan
        in_labels = hidden_in_urls(" ".join(spec.label.values()))
        hidden = [*spec.hidden_values(), *hidden_arguments(sys.argv), *in_labels]
        self._redactor = redactor = Redactor(hidden, os.environ)
        self._partial_lines: dict[tuple[int, str], bytes] = {}  # by repeat and stream
        self._is_disk_full = False
        now, options = datetime.now(timezone.utc), plan.record(spec)
        options["label"] = {key: redactor.argument(value) for key, value in spec.label.items()}
        if "command" in options:
            options["command"] = list(map(redactor.argument, options["command"]))
        created = RunCreated(
            id=store.next_id(now) if store else new_id(now),
            started=now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            invocation=store.invocation if store else None,
            suite=suite,
            benchmark=spec.benchmark,
            requested=Options.of(options),
            labels=options["label"],
        )
        self.source = source_of(spec)
        first = [created, Facts(source=self.source)]
        self.id, self.events = created.id, list[Event]()
        # If this process is killed, the run stays in the store as `incomplete`.
        self.folder = store.begin(finalize(first)) if store else None
        for event in first:
            self.record(event)

    def record(self, event: Event) -> None:
        if isinstance(event, Output):
            self._log((event.repeat, event.stream), event.data)
        if not event.is_stored:
            return
        if isinstance(event, Note):
            event = dataclasses.replace(event, text=self._redactor.text(event.text))
        elif isinstance(event, Failure):
            event = dataclasses.replace(event, message=self._redactor.text(event.message))
        self.events.append(event)
        self._write(event.repeat, event)

    def _log(self, stream: tuple[int, str], data: bytes, is_last: bool = False) -> None:
        """Whole lines only, or a secret could be split between two writes."""
        data = self._partial_lines.get(stream, b"") + data
        cut = len(data) if is_last else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - cut > _LONGEST_HELD_LINE:
            cut = data.rfind(b" ", cut) + 1 or len(data)
        self._partial_lines[stream] = data[cut:]
        if cut:
            self._write(stream[0], os.fsencode(self._redactor.text(os.fsdecode(data[:cut]))))

    def _write(self, repeat: int, content: Event | bytes) -> None:
        """A disk that fills fails the run, but does not stop it: its figures are still built."""
        if not self.folder or self._is_disk_full:
            return
        try:
            if isinstance(content, Event):
                self.folder.append_event(content)
            else:
                self.folder.append_log(repeat, content)
        except RunError as error:
            self._is_disk_full = True
            self.events.append(Failure("failed", str(error), repeat=repeat))

    def flush_logs(self) -> None:
        for stream in self._partial_lines:
            self._log(stream, b"", is_last=True)

    @property
    def refusal(self) -> str | None:
        refusals = (f.message for f in of_type(Failure, self.events) if f.status == "refused")
        return next(refusals, None)

    @property
    def was_refused_outright(self) -> bool:
        """Before any step was measured, so that there is nothing to keep."""
        return bool(self.refusal) and not of_type(Block, self.events)

    def finish(self) -> Result:
        """Make the Result, and store it. If that fails, its figures can still be shown."""
        self.flush_logs()
        result = finalize(self.events)
        try:
            if self.folder:
                self.folder.finish(result)
        except RunError as error:
            return dataclasses.replace(result, status="failed", error=str(error))
        return result

    def discard(self) -> None:
        if self.folder:
            self.folder.discard()


def source_of(spec: Spec) -> Source:
    """The commit of the model's file, or else of this folder, and digests of hidden values."""
    file = Path((getattr(spec, "model", None) or "").rpartition(":")[0]).expanduser()
    folder = file.parent if file.suffix == ".py" else Path()
    facts = commit_facts(spec) if spec.commit else git_facts(folder)
    hidden = [pair for pair in spec.env.items() if pair[0] not in RECORDED_VARIABLES]
    facts["env"] = {name: digest_of([(name, value)]) for name, value in hidden}
    facts["hidden_arguments"] = digest_of(hidden_arguments(getattr(spec, "command", ())))
    return Source.of({key: value for key, value in facts.items() if value not in (None, {})})
