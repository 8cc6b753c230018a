"""Writes that leave the old file or the new one after a kill or a power cut, and locks."""

import contextlib
import fcntl
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_PARTIAL = ".partial"
_LOCK_POLL_SECONDS = 0.05


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, pattern: str) -> None:
    """What killed writers left of the files that match. The caller holds the writers' lock."""
    for partial in folder.glob(f".{pattern}.*{_PARTIAL}"):
        partial.unlink()


def lock(
    path: Path, timeout: float = math.inf, waiting: Callable[[], object] = lambda: None
) -> IO[bytes]:
    """Held until it is closed or its process dies. BlockingIOError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as unless_taken:
        file = unless_taken.enter_context(path.open("ab"))
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                waiting()
                time.sleep(_LOCK_POLL_SECONDS)
            else:
                unless_taken.pop_all()
                return file


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
