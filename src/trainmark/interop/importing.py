"""Results from other programs' saved logs, from PerfKit's files, and from our own export."""

import gzip
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Facts, RunCreated, of_type
from trainmark.core.result import Options, Result
from trainmark.interop.logs import LogReader
from trainmark.interop.logs.formats import FORMATS
from trainmark.interop.perfkit.importing import read_perfkit
from trainmark.results.finalize import finalize
from trainmark.store import (
    Store,
    cannot_store,
    is_id,
    read_result,
    read_results,
)

MAX_BYTES = 2**31

_READER_VERSION = (
    2  # raise it when logs are read otherwise, so that an earlier import is not reused
)
_CHUNK_BYTES = 1 << 20
# Always in a training run's spec, and null where the log does not say.
_TRAINING_KEYS = ("model", "batch_size", "forward_only", "framework", "precision", "device")


@dataclass(frozen=True)
class _ExportedRun:
    result: Result
    lines: str | None = None  # PerfKit's, that it was made from
    original: str | None = None  # the id of the run of ours that they were made from


def _file_format(head: bytes) -> str | None:
    """`json` or `perfkit`, by a file's start; None for a log."""
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    first_line = text.partition("\n")[0]
    if text.startswith("{") and all(f'"{key}"' in first_line for key in ("metric", "unit", "test")):
        return "perfkit"
    is_ours = (
        re.match(r'(\[\s*)?\{\s*"', text) and '"schema_version"' in text and '"requested"' in text
    )
    return "json" if is_ours or re.fullmatch(r"\[\s*\]\s*", text) else None


def _read_exported(kind: str, file: Path, name: str) -> list[_ExportedRun]:
    try:
        exported_runs = list(
            map(_ExportedRun, read_results(file)) if kind == "json" else _perfkit(file)
        )
        for exported in exported_runs:
            if not is_id(exported.result.id):  # it names a folder in the store
                raise ValueError(f"{exported.result.id[:80]!r} is not a run's id")
            datetime.fromisoformat(exported.result.started.replace("Z", "+00:00"))
    except UsageError as error:
        raise UsageError(str(error).replace(str(file), name)) from None
    except (ValueError, OverflowError) as error:
        raise UsageError(f"Cannot read {name}: {error}.") from None
    return exported_runs


def _perfkit(file: Path) -> Iterator[_ExportedRun]:
    content = file.read_bytes()
    for result, run in read_perfkit(content.decode(json.detect_encoding(content)).split("\n")):
        original = run[0].run_uri if run[0].is_ours and is_id(run[0].run_uri) else None
        yield _ExportedRun(result, "".join(f"{sample.line}\n" for sample in run), original)


@dataclass(frozen=True)
class Imported:
    result: Result
    folder: Path
    new: bool  # or it was in the store already
    differs: bool = False  # from the stored run with its id, which stays


@dataclass(frozen=True)
class _Log:
    name: str
    copy: Path
    digest: str
    runs: list[list[Event]]


def import_logs(files: Sequence[Path], store: Store, pattern: str | None = None) -> list[Imported]:
    """One Result for each run in each file. If any file is refused, nothing is stored."""
    try:
        store.create()
        with store.staging() as staging:
            imported = _import(files, staging, store, pattern)
        for each in imported:
            store.commands.add_run(each.folder.name)
        return imported
    except OSError as error:
        raise UsageError(cannot_store(store.path, error)) from None


def _import(
    files: Sequence[Path], staging: Path, store: Store, pattern: str | None
) -> list[Imported]:
    read = [_read(file, staging / f"{n}.log", pattern) for n, file in enumerate(files)]
    logs = {log.digest: log for log in read if isinstance(log, _Log)}.values()
    exported_runs = {e.result.id: e for own in read if isinstance(own, list) for e in own}.values()
    stored_ids = store.ids() if logs else []
    return [
        _store_log(log, index, staging, store, stored_ids)
        for log in logs
        for index in range(len(log.runs))
    ] + [_store_exported(exported, staging, store) for exported in exported_runs]


def _chunks(file: Path) -> Iterator[bytes]:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as source:
            while chunk := source.read(_CHUNK_BYTES):
                yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {file}: {getattr(error, 'strerror', 0) or error}.") from None


def _read(file: Path, copy: Path, pattern: str | None) -> _Log | list[_ExportedRun]:
    rest = _chunks(file)
    chunks = itertools.chain([head := next(rest, b"")], rest)
    if pattern is not None or not (kind := _file_format(head)):
        return _read_log(file, chunks, copy, pattern)
    with copy.open("wb") as kept:
        for chunk in chunks:
            kept.write(chunk)
            if kept.tell() > MAX_BYTES:
                raise UsageError(f"{file} is over {MAX_BYTES >> 30} GiB. Import it in parts.")
    return _read_exported(kind, copy, str(file))


def _read_log(file: Path, chunks: Iterable[bytes], copy: Path, pattern: str | None) -> _Log:
    """In one pass, so that a pipe or a growing file is stored just as it was read."""
    reader, digest = LogReader(pattern), hashlib.sha256(ascii([_READER_VERSION, pattern]).encode())
    copy.touch(0o600)  # nobody has looked for secrets in it
    with copy.open("wb") as kept:
        for chunk in chunks:
            reader.feed(chunk)
            digest.update(chunk)
            kept.write(chunk)
    if runs := reader.finish_runs():
        return _Log(file.name, copy, digest.hexdigest(), runs)
    if pattern is not None:
        raise UsageError(f"No line of {file} matches --pattern {pattern!r}.")
    raise UsageError(
        f"Nothing was recognised in {file}. The known formats are {', '.join(FORMATS)}, "
        "PerfKit's JSON lines and our own JSON; --pattern reads any other."
    )


def _store_log(
    log: _Log, index: int, staging: Path, store: Store, stored_ids: list[str]
) -> Imported:
    suffix = f"{index:03d}{log.digest[:12]}"
    if stored := next((name for name in stored_ids if name.endswith(suffix)), None):
        return Imported(read_result(store.path / stored), store.path / stored, new=False)
    facts, now = of_type(Facts, log.runs[index])[0], datetime.now(timezone.utc)
    unknown = dict.fromkeys(_TRAINING_KEYS if facts.benchmark == "train" else ())
    created = RunCreated(
        id=store.next_id(now) + suffix,
        started=now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        benchmark=str(facts.benchmark),
        requested=Options.of(unknown).merged(facts.spec),
        labels={"log": log.name},
    )
    result = finalize(events := [created, *log.runs[index]])
    store.add(result, staging, events, log.copy)
    return Imported(result, store.path / result.id, new=True)


def _store_exported(exported: _ExportedRun, staging: Path, store: Store) -> Imported:
    result, log = exported.result, None
    for name in filter(None, (exported.original, result.id)):
        if store.has(name):
            stored = read_result(place := store.path / name)
            return Imported(
                stored, place, new=False, differs=not exported.lines and stored != result
            )
    if exported.lines:
        (log := staging / f"{result.id}.log").write_text(exported.lines, "utf-8")
    store.add(result, staging, log=log)
    return Imported(result, store.path / result.id, new=True)
