"""The store: one folder per run, holding `result.json`, the raw events and the workers' logs."""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import UNFINISHED, Event, encode
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.core.specs.base import Spec

RESULT_FILE, EVENTS_FILE, VERDICTS_FILE = "result.json", "events.jsonl", "verdicts.json"
_REFUSAL = ".refused-"  # and its time, as an id: an empty file can be made on a full disk

if TYPE_CHECKING:
    from trainmark.results.decoding import Decoding

# What a file that parses, but does not hold what trainmark writes, can raise.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_UNREADABLE = (OSError, RecursionError, *DAMAGE)


def new_id(now: datetime | None = None) -> str:
    now = now or datetime.now(timezone.utc)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(3)}"


def is_id(name: str) -> bool:
    """Those of imported runs are longer than others."""
    return bool(re.fullmatch(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{9,32}", name))


class Store:
    """The runs that are begun through one Store object count as one command's."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("TRAINMARK_RESULTS") or "trainmark-results"
        self.path = Path(chosen).expanduser()
        self.invocation = new_id()
        self.suite: dict[str, Any] | None = None  # for the runs that are begun next
        self.begun: list[str] = []  # their ids

    def begin(self, spec: Spec) -> "RunFolder":
        now = datetime.now(timezone.utc)
        blank = Result(
            id=new_id(now),
            started=now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            invocation=self.invocation,
            suite=self.suite,
            benchmark=spec.benchmark,
            status="incomplete",
            error=UNFINISHED,
            spec=spec.to_record(),
            requested=spec.to_record(),
            labels=dict(spec.label),
        )
        self.begun.append(blank.id)
        try:
            return RunFolder(self.path / blank.id, blank)
        except OSError as error:
            raise UsageError(cannot_store(self.path, error)) from None

    def rewrite(self, result: Result) -> None:
        if (self.path / result.id).is_dir():  # only host 0 keeps a job's
            _write_result(self.path / result.id, result)

    def note_refusal(self) -> None:
        """That a command meant to measure ended in an error, so that no gate passes for it."""
        with contextlib.suppress(OSError):  # without a store, there is nothing to pass on
            earlier = list(self.path.glob(f"{_REFUSAL}*"))
            (self.path / f"{_REFUSAL}{new_id()}").touch()
            for file in earlier:
                file.unlink()

    def last_refusal(self) -> str | None:
        """When, as an id."""
        names = (file.name.removeprefix(_REFUSAL) for file in self.path.glob(f"{_REFUSAL}*"))
        return max(filter(is_id, names), default=None)

    def ids(self) -> list[str]:
        """Oldest first."""
        if not self.path.is_dir():
            return []
        with os.scandir(self.path) as entries:
            return sorted(
                entry.name
                for entry in entries
                if entry.is_dir()
                and (is_id(entry.name) or os.access(f"{entry.path}/{RESULT_FILE}", os.F_OK))
            )

    def results(self, warn: Callable[[str], None], brief: bool = False) -> Iterator[Result]:
        """Oldest first. A run that cannot be read is named, and does not hide the others.

        `brief` ones hold only what a list of runs shows, and are read several times as fast.
        """
        return (result for _, result in self.named_results(warn, brief))

    def named_results(
        self, warn: Callable[[str], None], brief: bool = False
    ) -> Iterator[tuple[str, Result]]:
        """With the names of their folders."""
        root = str(self.path)
        for name in self.ids():
            try:
                yield name, read_result(f"{root}/{name}", brief)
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
        self._is_cut = False
        # Under another name at first, so that a run's folder never lacks its Result.
        unborn = path.with_name(f".{path.name}")
        unborn.mkdir(parents=True)
        try:
            _write_json(unborn / RESULT_FILE, blank.to_dict())
            unborn.rename(path)
        finally:
            shutil.rmtree(unborn, ignore_errors=True)
        self._file = (path / EVENTS_FILE).open("w", buffering=1)

    def record(self, event: Event) -> None:
        """A disk that fills fails the run, but does not stop it: its figures are still built."""
        if event["event"] in ("progress", "estimate", "alive"):
            return
        is_text = event["event"] in ("log", "output")
        if not is_text:
            self.events.append(event)
        if self._is_cut:
            return
        try:
            if is_text:
                with (self.path / f"worker-{event['repeat']}.log").open("ab") as log:
                    log.write(event["data"] if "data" in event else event["text"].encode())
            else:
                self._file.write(encode(event))
        except OSError as error:
            self._is_cut = True
            failure = {"status": "failed", "message": cannot_store(self.path.parent, error)}
            self.events.append({"event": "failure", "repeat": event["repeat"], **failure})

    def write(self, result: Result) -> None:
        _write_result(self.path, result)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it holds only a line that `record` could not write
            self._file.close()

    def discard(self) -> None:
        shutil.rmtree(self.path)


def read_events(folder: Path) -> list[Event]:
    with (folder / EVENTS_FILE).open() as lines:
        return [json.loads(line) for line in lines if line.endswith("\n")]


def read_result(folder: Path | str, brief: bool = False) -> Result:
    file = f"{folder}/{RESULT_FILE}"
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (pathlib costs more than this)
            return _decoding().decode(stream.read(), brief)
    except _UNREADABLE as error:
        raise UsageError(f"Cannot read {file}: {error}") from None


def read_results(file: Path) -> list[Result]:
    """What --json or `results export` printed: one Result, or a list."""
    try:
        found = json.loads(file.read_bytes())
        return [checked_result(each) for each in (found if type(found) is list else [found])]
    except _UNREADABLE as error:
        raise UsageError(f"Cannot read {file} as Results: {error}") from None


def checked_result(data: dict[str, Any]) -> Result:
    """Raises one of DAMAGE."""
    return _decoding().check(data)


@contextlib.contextmanager
def naming_damage(result: Result) -> Iterator[None]:
    """Around code that takes apart the free-form sections of a Result from a file."""
    try:
        yield
    except DAMAGE as error:
        raise UsageError(f"Run {result.id} is damaged: {error!r}") from None


@functools.cache
def _decoding() -> "Decoding":
    from trainmark.results.decoding import Decoding  # late: a run itself reads no Result

    return Decoding()


def write_verdicts(folder: Path, verdicts: list[dict[str, Any]]) -> None:
    """What the gates last said of a run: each has `gate`, `metric`, `verdict` and `reason`."""
    _write_json(folder / VERDICTS_FILE, verdicts)


def read_verdicts(folder: Path) -> list[dict[str, Any]]:
    file = folder / VERDICTS_FILE
    try:
        return _decoding().check_verdicts(json.loads(file.read_bytes())) if file.exists() else []
    except _UNREADABLE as error:
        raise UsageError(f"Cannot read {file}: {error}") from None


def cannot_store(store: Path, error: OSError) -> str:
    return f"Cannot store results in {store}: {error.strerror}."


def _write_result(folder: Path, result: Result) -> None:
    try:
        _write_json(folder / RESULT_FILE, result.to_dict())
    except OSError as error:
        raise RunError(cannot_store(folder.parent, error)) from None


def _write_json(file: Path, document: object) -> None:
    with replacing(file) as partial:
        partial.write_text(json.dumps(document, indent=2) + "\n")
