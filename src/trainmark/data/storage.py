"""File helpers for data sets: the page cache, free space, staged writes and progress reports."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainmark.core.errors import UsageError

Progress = Callable[[str, int, int], None]  # what, done, total

_INTERVAL_SECONDS = 0.2

_MAYBE_UNWRITTEN_SECONDS = 300


class ProgressCounter:
    """Counts finished work, and reports it at the start, the end and a few times a second."""

    def __init__(self, progress: Progress | None, what: str, total: int) -> None:
        self._progress, self._what, self._total = progress, what, total
        self._done = 0
        self._due = 0.0
        self.add(0)

    def add(self, amount: int = 1) -> None:
        self._done += amount
        if self._progress and (self._done == self._total or time.monotonic() >= self._due):
            self._progress(self._what, self._done, self._total)
            self._due = time.monotonic() + _INTERVAL_SECONDS


def bytes_from_storage() -> int | None:
    """What this process has really fetched so far, page-cache hits left out."""
    try:
        return int(Path("/proc/self/io").read_text().split("\nread_bytes:")[1].split()[0])
    except (OSError, IndexError):
        return None


@contextmanager
def open_fd(path: str | Path) -> Iterator[int]:
    number = os.open(path, os.O_RDONLY)
    try:
        yield number
    finally:
        os.close(number)


@contextmanager
def on_os_error(action: str) -> Iterator[None]:
    """Turn an OSError into a message for the user."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot {action}: {error}.") from error


def evict(files: Iterable[str | Path], counter: ProgressCounter) -> None:
    """Drop just these files from the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise UsageError("--cold needs posix_fadvise, which this system lacks.")
    for file in files:
        counter.add()
        try:
            number = os.open(file, os.O_RDONLY)
        except OSError:
            continue  # reported, or skipped and counted, when its turn comes to be read
        with on_os_error(f"evict {file} for --cold"), os.fdopen(number, "rb", buffering=0):
            # The kernel keeps pages that it has not yet written out.
            if time.time() - os.fstat(number).st_mtime < _MAYBE_UNWRITTEN_SECONDS:
                os.fdatasync(number)
            os.posix_fadvise(number, 0, 0, os.POSIX_FADV_DONTNEED)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def fingerprint(
    files: Iterable[str | Path], root: Path, counter: ProgressCounter | None = None
) -> str:
    """A digest that changes when any of the files is added, removed, renamed or rewritten.

    Names count from `root`, so it is the same through any link to that folder.
    """
    state, prefix = hashlib.sha256(), str(root)
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116 (a million Paths take seconds)
            # ctime tells of a rewrite that kept both size and mtime.
            facts = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            facts = []
        state.update(os.fsencode(f"{str(file).removeprefix(prefix)}\0{facts}"))
        if counter:
            counter.add()
    return state.hexdigest()[:16]


def total_size(files: Iterable[str | Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):  # reported, or skipped and counted, when it is read
            total += Path(file).stat().st_size
    return total


def format_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def require_space(folder: Path, size: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise UsageError(
            f"{what} needs {format_size(size)}, but {folder} has {format_size(free)} free."
        )


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder whose entries move into `folder` only once all are complete."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as stage:
        yield Path(stage)
        for entry in sorted(Path(stage).iterdir()):
            entry.replace(folder / entry.name)
