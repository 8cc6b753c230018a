"""The store: one folder per run, holding `result.json`, the raw events and the workers' logs."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.events import UNFINISHED, Event, encode
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec

RESULT_FILE, EVENTS_FILE = "result.json", "events.jsonl"


class Store:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("TRAINMARK_RESULTS") or "trainmark-results"
        self.path = Path(chosen).expanduser()

    def begin(self, spec: Spec) -> "RunFolder":
        now = datetime.now(timezone.utc)
        blank = Result(
            id=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(3)}",
            started=now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            benchmark=spec.benchmark,
            status="incomplete",
            error=UNFINISHED,
            spec=spec.to_record(),
            requested=spec.to_record(),
            labels=dict(spec.label),
        )
        try:
            return RunFolder(self.path / blank.id, blank)
        except OSError as error:
            raise UsageError(f"Cannot store results in {self.path}: {error.strerror}.") from None

    def ids(self) -> list[str]:
        """Oldest first."""
        return sorted(file.parent.name for file in self.path.glob(f"*/{RESULT_FILE}"))

    def results(self, warn: Callable[[str], None]) -> Iterator[Result]:
        """Oldest first. A run that cannot be read is named, and does not hide the others."""
        for run in self.ids():
            try:
                yield read_result(self.path / run)
            except UsageError as error:
                warn(str(error))

    def find(self, run: str) -> Path:
        """The folder of `latest`, of a path, or of an id or any part that only one id has."""
        if (Path(run) / RESULT_FILE).is_file():
            return Path(run)
        if Path(run).name == RESULT_FILE:
            return Path(run).parent
        ids = self.ids()
        matches = ids[-1:] if run == "latest" else [each for each in ids if run in each]
        if len(matches) != 1:
            count = f"{len(matches)} runs" if matches else "No run"
            raise UsageError(f"{count} in {self.path} match{'' if matches else 'es'} {run!r}.")
        return self.path / matches[0]


class RunFolder:
    """A run in progress. If its command is killed, it stays in the store as `incomplete`."""

    def __init__(self, path: Path, blank: Result) -> None:
        self.path, self.blank = path, blank
        self.events: list[Event] = []
        path.mkdir(parents=True)
        self.write(blank)
        self._file = (path / EVENTS_FILE).open("w", buffering=1)

    def record(self, event: Event) -> None:
        if event["event"] in ("log", "output"):
            with (self.path / f"worker-{event['repeat']}.log").open("ab") as log:
                log.write(event["data"] if "data" in event else event["text"].encode())
        elif event["event"] not in ("progress", "estimate", "alive"):
            self.events.append(event)
            self._file.write(encode(event))

    def write(self, result: Result) -> None:
        with replacing(self.path / RESULT_FILE) as partial:
            partial.write_text(json.dumps(result.to_dict(), indent=2) + "\n")

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        shutil.rmtree(self.path)


def read_events(folder: Path) -> list[Event]:
    with (folder / EVENTS_FILE).open() as lines:
        return [json.loads(line) for line in lines if line.endswith("\n")]


def read_result(folder: Path) -> Result:
    file = folder / RESULT_FILE
    try:
        return Result.from_dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"Cannot read {file}: {error}") from None
