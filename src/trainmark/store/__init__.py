"""The store: one folder per run, holding `result.json`, the raw events and the workers' logs."""

import atexit
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event, encode
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.core.serialization import Section
from trainmark.store.commands import CommandLog

RESULT_FILE, EVENTS_FILE, VERDICTS_FILE = "result.json", "events.jsonl", "verdicts.json"
_END_LINES, _END_BYTES = 5, 1000
_DEFAULT_PATH = "trainmark-results"
_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{9,32}")
_ID_TIME_LENGTH = len("20260301-120000-000")
LOG_FILE = "imported.log"
SUPERSEDED = "superseded"  # marks a run that a suite's --resume has run again


_UNREADABLE = (OSError, ValueError, RecursionError)


def new_id(now: datetime | None = None) -> str:
    now = now or datetime.now(timezone.utc)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(3)}"


def is_id(name: str) -> bool:
    """Those of imported runs are longer than others."""
    return bool(_ID.fullmatch(name))


class Store:
    """The runs that are begun through one Store object count as one command's."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("TRAINMARK_RESULTS") or _DEFAULT_PATH
        self.path = Path(chosen).expanduser()
        self.invocation = new_id()
        self.commands = CommandLog(self.path.absolute())

    @contextlib.contextmanager
    def command(self) -> Iterator["Store"]:
        """Around whatever is meant to measure, so that `check` knows of it however it ends."""
        with contextlib.suppress(OSError):  # the first run says why
            self.create()
        with self.commands.running(self._newest_id()):
            try:
                yield self
            except BrokenPipeError:  # as after `| head`
                raise
            except (Exception, KeyboardInterrupt):
                self.commands.mark_failed()
                raise

    def script_command(self) -> contextlib.AbstractContextManager["Store"]:
        """For a call from the user's script, which fails too if the script later crashes."""
        _fail_if_script_crashes(self.path.absolute())
        return self.command()

    def create(self) -> None:
        """A folder that was already in use may be the user's to track, so git ignores no other."""
        self.path.mkdir(parents=True, exist_ok=True)
        with os.scandir(self.path) as entries:
            if next(entries, None) is None:
                (self.path / ".gitignore").write_text("*\n")

    @property
    def is_unused_default(self) -> bool:
        return self.path == Path(_DEFAULT_PATH) and not self.path.exists()

    def next_id(self, now: datetime) -> str:
        """It sorts after every stored run, even if a clock is or was wrong."""
        name, newest = new_id(now), self._newest_id()
        if name[:_ID_TIME_LENGTH] > newest[:_ID_TIME_LENGTH]:
            return name
        second, _, count = newest.rpartition("-")
        return f"{second}-{int(count[:9], 16) + 1:09x}{secrets.token_hex(3)}"

    def _newest_id(self) -> str:
        with contextlib.suppress(OSError):
            return next(filter(is_id, sorted(os.listdir(self.path), reverse=True)), "")  # noqa: PTH208
        return ""

    def begin(self, blank: Result) -> "RunFolder":
        try:
            self.create()
            self.commands.add_run(blank.id)
            with self.staging() as staging:  # so that a run's folder never lacks its Result
                self.add(blank, staging)
            return RunFolder(self.path / blank.id)
        except OSError as error:
            raise UsageError(cannot_store(self.path, error)) from None

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder from which a whole run can enter the store with one rename."""
        (folder := self.path / f".staging-{secrets.token_hex(6)}").mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def add(
        self, result: Result, staging: Path, events: Iterable[Event] = (), log: Path | None = None
    ) -> None:
        """Store a Result whole, with the log in `staging` that it was read from."""
        (folder := staging / result.id).mkdir()
        _write_json(folder / RESULT_FILE, result.to_dict())
        (folder / EVENTS_FILE).write_text("".join(map(encode, events)))
        if log:
            try:
                os.link(log, folder / LOG_FILE)  # so that a log of many runs takes room once
            except OSError:
                shutil.copy(log, folder / LOG_FILE)
        folder.rename(self.path / result.id)

    def has(self, run_id: str) -> bool:
        return (self.path / run_id).is_dir()

    def end_of_output(self, run_id: str) -> str:
        """The last lines that a run's first process printed, which are stored without secrets."""
        try:
            with (self.path / run_id / "worker-0.log").open("rb") as log:
                log.seek(max(log.seek(0, os.SEEK_END) - _END_BYTES, 0))
                lines = log.read().decode(errors="replace").splitlines()
        except OSError:
            return ""
        return "\n".join([line for line in lines if line.strip()][-_END_LINES:])

    def mark(self, run_id: str, name: str) -> None:
        """An empty file in the run's folder, since its Result never changes."""
        (self.path / run_id / name).touch()

    def is_marked(self, run_id: str, name: str) -> bool:
        return (self.path / run_id / name).exists()

    def ids(self) -> list[str]:
        """Oldest first."""
        if not self.path.is_dir():
            return []
        with os.scandir(self.path) as entries:
            return sorted(
                entry.name
                for entry in entries
                if entry.is_dir()
                and (_ID.fullmatch(entry.name) or os.access(f"{entry.path}/{RESULT_FILE}", os.F_OK))
            )

    def results(self, warn: Callable[[str], None], brief: bool = False) -> Iterator[Result]:
        """Oldest first. A run that cannot be read is named, and does not hide the others.

        `brief` ones hold only what a list of runs shows, and are read several times as fast.
        """
        return (result for _, result in self.named_results(warn, brief))

    def named_results(
        self, warn: Callable[[str], None], brief: bool = False, names: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Result]]:
        """With the names of their folders: all of them, or these."""
        root = str(self.path)
        for name in self.ids() if names is None else names:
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


@functools.cache
def _fail_if_script_crashes(store: Path) -> None:
    def at_exit() -> None:
        # Python sets it for an uncaught exception, and so do pytest and interactive shells.
        is_script = not hasattr(sys, "ps1") and "pytest" not in sys.modules
        if is_script and hasattr(sys, "last_value"):
            CommandLog(store).mark_failed()

    atexit.register(at_exit)


class RunFolder:
    """A run in progress. A write that fails raises RunError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._events = (path / EVENTS_FILE).open("w", buffering=1)

    def append_event(self, event: Event) -> None:
        with self._writing():
            self._events.write(encode(event))

    def append_log(self, repeat: int, data: bytes) -> None:
        file = self.path / f"worker-{repeat}.log"
        with self._writing(), open(file, "ab", opener=_owner_only) as log:
            log.write(data)

    def finish(self, result: Result) -> None:
        self._close()
        with self._writing():
            _write_json(self.path / RESULT_FILE, result.to_dict())

    def discard(self) -> None:
        self._close()
        shutil.rmtree(self.path)
        CommandLog(self.path.parent).withdraw_run(self.path.name)

    def _close(self) -> None:
        with contextlib.suppress(OSError):  # it holds only a line that could not be written
            self._events.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(cannot_store(self.path.parent, error)) from None


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _reading(file: Path | str) -> Iterator[Any]:
    """Gives the decoder, which is loaded late because a run itself reads no Result."""
    from trainmark.store import decoding

    try:
        yield decoding
    except _UNREADABLE as error:
        raise UsageError(f"Cannot read {file}: {error}") from None


def read_events(folder: Path) -> list[Event]:
    with _reading(file := folder / EVENTS_FILE) as decoding, file.open("rb") as lines:
        whole = (line for line in lines if line.endswith(b"\n"))  # a kill can cut the last short
        return list(filter(None, map(decoding.checked_event, whole)))


def read_result(folder: Path | str, brief: bool = False) -> Result:
    file = f"{folder}/{RESULT_FILE}"
    with _reading(file) as decoding, open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (faster)
        content = stream.read()
        result: Result = (
            decoding.brief_result(content)
            if brief
            else decoding.checked_result(decoding.parsed(content))
        )
        return result


def read_results(file: Path) -> list[Result]:
    """What --json or `results export` printed: one Result, or a list."""
    with _reading(f"{file} as Results") as decoding:
        found = decoding.parsed(file.read_bytes())
        return list(map(decoding.checked_result, found if type(found) is list else [found]))


class StoredVerdict(Section):
    """What a gate last said of a run. It has a Judgement's other keys too."""

    gate: str | None = None
    metric: str | None = None
    verdict: str = "error"
    reason: str | None = None


def write_verdicts(folder: Path, verdicts: list[dict[str, Any]]) -> None:
    _write_json(folder / VERDICTS_FILE, verdicts)


def read_verdicts(folder: Path) -> list[StoredVerdict]:
    with _reading(file := folder / VERDICTS_FILE) as decoding:
        found = decoding.parsed(file.read_bytes()) if file.exists() else []
        return [decoding.checked(StoredVerdict, each) for each in decoding.checked(list, found)]


def cannot_store(store: Path, error: OSError) -> str:
    return f"Cannot store results in {store}: {error.strerror}."


def _write_json(file: Path, document: object) -> None:
    with replacing(file) as partial:
        partial.write_text(json.dumps(document, indent=2) + "\n")
