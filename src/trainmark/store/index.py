"""A SQLite index of what one query needs from each run, which spares reading every Result.

The folders are the only truth. A row counts only while its `result.json` is unchanged, so any
index, however old, gives the right answer, and one that cannot be used counts as empty. An index
is replaced whole and never changed in place, so it needs no locks, which NFS may not honour.
"""

import contextlib
import functools
import hashlib
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.files import replacing
from trainmark.core.paths import cache_dir
from trainmark.core.result import Result
from trainmark.store import RESULT_FILE, Store, read_result

FOLDER = ".index"
MAX_FILES = 16
_REWRITE_SHARE = 0.002  # of the rows. With fewer out of date, reading those runs is cheaper
_CHECKSUM = slice(68, 72)  # the header's application id. SQLite misses damage within a value
_SECOND = 10**9
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE summaries (id INTEGER PRIMARY KEY, json TEXT);
    CREATE TABLE runs (name TEXT, stamp INTEGER, summary INTEGER REFERENCES summaries);
"""

_Rows = dict[str, tuple[int, str]]  # by folder: its Result's stamp, and the summary


class Index:
    """`query` names `summarize`, which must give JSON data that depends on the Result alone."""

    def __init__(
        self,
        store: Store,
        query: str,
        summarize: Callable[[Result], object],
        warn: Callable[[str], None],
        brief: bool = False,
    ) -> None:
        self._store, self._summarize, self._warn, self._brief = store, summarize, warn, brief
        digest = hashlib.sha256(ascii([query, _code_checksum()]).encode()).hexdigest()
        self._file_name = f"{digest[:16]}.sqlite"
        self.names = store.ids()
        self._added: _Rows = {}

    def summaries(self, names: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each folder's name, and its summary as JSON. An unreadable run is named and skipped."""
        if not self.names:
            return
        # Looking up a relative path is faster, and this loop is most of a large query's time.
        rows, root = self._rows, os.open(self._store.path, os.O_RDONLY)
        try:
            for name in names:
                try:
                    found = os.stat(f"{name}/{RESULT_FILE}", dir_fd=root)
                except OSError:
                    yield from self._read(name, None, 0)
                    continue
                # No program can set the change time, as `cp -p` does the other.
                stamp = hash((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
                if (row := rows.get(name)) and row[0] == stamp:
                    yield name, row[1]
                else:
                    yield from self._read(name, stamp, found.st_ctime_ns)
        finally:
            os.close(root)

    def _read(self, name: str, stamp: int | None, changed: int) -> Iterator[tuple[str, str]]:
        # A second write within one tick of the file system's clock would keep the stamp.
        tick = _SECOND // 20 if changed % _SECOND else 2 * _SECOND
        is_settled = time.time_ns() - changed > tick
        try:
            result = read_result(f"{self._store.path}/{name}", self._brief)
        except UsageError as error:
            self._warn(str(error))
            return
        summary = json.dumps(self._summarize(result))
        # A running command will replace its Result, which `stat` on NFS can miss for a minute.
        is_final = is_settled and result.status != "incomplete"
        if stamp is not None and is_final and name.isprintable():  # SQLite takes only Unicode
            self._added[name] = stamp, summary
        yield name, summary

    def save(self) -> None:
        """Keep what was learnt, if that is worth the time and there is somewhere to write."""
        deleted = max(len(self._rows) - len(self.names), 0)
        if len(self._added) + deleted <= _REWRITE_SHARE * len(self._rows):
            return
        rows = self._rows | self._added
        rows = {name: rows[name] for name in self.names if name in rows}
        for file in self._files():
            with contextlib.suppress(OSError, sqlite3.Error):
                _write(file, rows)
                return

    @functools.cached_property
    def _rows(self) -> _Rows:
        times = {}
        for file in self._files():
            with contextlib.suppress(OSError):
                times[file] = file.stat().st_mtime_ns
        for file in sorted(times, key=times.__getitem__, reverse=True):
            with contextlib.suppress(OSError, LookupError, sqlite3.Error):
                return _load(file)
        return {}

    def _files(self) -> Iterator[Path]:
        """In the store or, for one that cannot be written, in the user's cache."""
        yield self._store.path / FOLDER / self._file_name
        digest = hashlib.sha256(os.fsencode(self._store.path.resolve())).hexdigest()[:16]
        with contextlib.suppress(OSError):
            yield cache_dir() / f"index-{digest}" / self._file_name


@functools.cache
def _code_checksum() -> int:
    """Other code may summarize otherwise, and an editable install keeps its version."""
    checksum = 0
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(each for each in names if each.endswith(".py")):
            checksum = zlib.crc32(Path(folder, name).read_bytes(), checksum)
    return checksum


def _checksum(content: bytes) -> bytes:
    view = memoryview(content)
    return zlib.crc32(view[_CHECKSUM.stop :], zlib.crc32(view[: _CHECKSUM.start])).to_bytes(
        4, "big"
    )


def _connect(file: Path, option: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{file.absolute().as_uri()}?{option}=1", uri=True))


def _load(file: Path) -> _Rows:
    if (content := file.read_bytes())[_CHECKSUM] != _checksum(content):
        raise sqlite3.DatabaseError("damaged")
    with _connect(file, "immutable") as database:
        summaries = dict(database.execute("SELECT id, json FROM summaries"))
        runs = database.execute("SELECT name, stamp, summary FROM runs")
        return {name: (stamp, summaries[summary]) for name, stamp, summary in runs}


def _write(file: Path, rows: _Rows) -> None:
    file.parent.mkdir(exist_ok=True)
    ids: dict[str, int] = {}  # many runs share a summary
    runs = [(name, stamp, ids.setdefault(text, len(ids))) for name, (stamp, text) in rows.items()]
    with replacing(file) as partial:
        with _connect(partial, "nolock") as database, database:
            database.executescript(_SCHEMA)
            database.executemany("INSERT INTO summaries (json, id) VALUES (?, ?)", ids.items())
            database.executemany("INSERT INTO runs VALUES (?, ?, ?)", runs)
        with partial.open("r+b") as stream:
            checksum = _checksum(stream.read())
            stream.seek(_CHECKSUM.start)
            stream.write(checksum)
    with contextlib.suppress(OSError):  # another process may be tidying too
        (file.parent / ".gitignore").write_text("*\n")  # the store itself may be tracked
        # Those of other queries and versions, and what killed writers left.
        others = sorted(file.parent.glob("*.sqlite*"), key=lambda each: each.stat().st_mtime_ns)
        for old in others[:-MAX_FILES]:
            old.unlink()
