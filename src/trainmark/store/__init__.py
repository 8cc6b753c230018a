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
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import UNFINISHED, Event, encode
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.core.secrets import RECORDED_VARIABLES, Redactor, digest_of, hidden_arguments
from trainmark.core.source import git_facts
from trainmark.spec.base import Spec
from trainmark.store.commands import CommandLog

RESULT_FILE, EVENTS_FILE, VERDICTS_FILE = "result.json", "events.jsonl", "verdicts.json"
_DEFAULT_PATH = "trainmark-results"
_ID_TIME_LENGTH = len("20260301-120000-000")
_LONGEST_HELD_LINE = 2**16

if TYPE_CHECKING:
    from trainmark.store.decoding import Decoding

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
        chosen = path or os.environ.get("TRAINMARK_RESULTS") or _DEFAULT_PATH
        self.path = Path(chosen).expanduser()
        self.invocation = new_id()
        self.suite: dict[str, Any] | None = None  # for the runs that are begun next
        self.begun: list[str] = []  # their ids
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

    def begin(self, spec: Spec) -> "RunFolder":
        now, redactor = datetime.now(timezone.utc), Redactor(spec.hidden_values(), os.environ)
        record = spec.to_record()
        record["label"] = {key: redactor.argument(value) for key, value in spec.label.items()}
        if "command" in record:
            record["command"] = list(map(redactor.argument, record["command"]))
        blank = Result(
            id=self.next_id(now),
            started=now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            invocation=self.invocation,
            suite=self.suite,
            benchmark=spec.benchmark,
            status="incomplete",
            error=UNFINISHED,
            spec=record,
            requested=dict(record),
            labels=record["label"],
            source=_source_facts(spec),
        )
        self.begun.append(blank.id)
        try:
            self.create()
            self.commands.add_run(blank.id)
            return RunFolder(self.path / blank.id, blank, redactor)
        except OSError as error:
            raise UsageError(cannot_store(self.path, error)) from None

    def rewrite(self, result: Result) -> None:
        if (self.path / result.id).is_dir():  # only host 0 keeps a job's
            _write_result(self.path / result.id, result)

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


@functools.cache
def _fail_if_script_crashes(store: Path) -> None:
    def at_exit() -> None:
        # Python sets it for an uncaught exception, and so do pytest and interactive shells.
        is_script = not hasattr(sys, "ps1") and "pytest" not in sys.modules
        if is_script and hasattr(sys, "last_value"):
            CommandLog(store).mark_failed()

    atexit.register(at_exit)


def _source_facts(spec: Spec) -> dict[str, Any]:
    """The commit of the model's file, or else of this folder, and digests of hidden values."""
    file = Path((getattr(spec, "model", None) or "").rpartition(":")[0]).expanduser()
    facts = git_facts(file.parent if file.suffix == ".py" else Path())
    facts["env"] = {
        name: digest_of([(name, value)])
        for name, value in spec.env.items()
        if name not in RECORDED_VARIABLES
    }
    facts["hidden_arguments"] = digest_of(hidden_arguments(getattr(spec, "command", ())))
    return {key: value for key, value in facts.items() if value not in (None, {})}


class RunFolder:
    """A run in progress. If its command is killed, it stays in the store as `incomplete`."""

    def __init__(self, path: Path, blank: Result, redactor: Redactor | None = None) -> None:
        self.path, self.blank = path, blank
        self.redactor = redactor or Redactor([], {})
        self._partial_lines: dict[tuple[int, str], bytes] = {}  # by repeat and stream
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
        if event["event"] in ("log", "output"):
            data = event["data"] if "data" in event else event["text"].encode()
            self._log((event["repeat"], event.get("stream", "")), data)
            return
        for key in ("message", "text"):
            if key in event:
                event[key] = self.redactor.text(event[key])
        self.events.append(event)
        with self._writing(event["repeat"]):
            if not self._is_cut:
                self._file.write(encode(event))

    def _log(self, stream: tuple[int, str], data: bytes, is_last: bool = False) -> None:
        """Whole lines only, or a secret could be split between two writes."""
        data = self._partial_lines.get(stream, b"") + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if is_last or len(data) - cut > _LONGEST_HELD_LINE:
            cut = len(data) if is_last else data.rfind(b" ") + 1 or len(data)
        self._partial_lines[stream] = data[cut:]
        if cut and not self._is_cut:
            file = self.path / f"worker-{stream[0]}.log"
            with self._writing(stream[0]), open(file, "ab", opener=_owner_only) as log:
                log.write(os.fsencode(self.redactor.text(os.fsdecode(data[:cut]))))

    @contextlib.contextmanager
    def _writing(self, repeat: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_cut = True
            failure = {"status": "failed", "message": cannot_store(self.path.parent, error)}
            self.events.append({"event": "failure", "repeat": repeat, **failure})

    def write(self, result: Result) -> None:
        _write_result(self.path, result)

    def close(self) -> None:
        for stream in self._partial_lines:
            self._log(stream, b"", is_last=True)
        with contextlib.suppress(OSError):  # it holds only a line that `record` could not write
            self._file.close()

    def discard(self) -> None:
        shutil.rmtree(self.path)
        CommandLog(self.path.parent).withdraw_run(self.blank.id)


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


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
    from trainmark.store.decoding import Decoding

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
