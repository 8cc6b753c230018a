"""Where trainmark keeps what it can rebuild."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def cache_dir() -> Path:
    """The user's private cache folder, made on first use. Without a usable home, one in /tmp."""
    if chosen := os.environ.get("TRAINMARK_CACHE"):
        folder = Path(chosen).expanduser().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder
    with contextlib.suppress(OSError, RuntimeError):  # the latter for a user without a home
        base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
        (base / "trainmark").mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(base / "trainmark", os.W_OK):
            return base / "trainmark"
    folder = Path(tempfile.gettempdir()) / f"trainmark-cache-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()  # code is run from it, so nobody else may have made it
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise PermissionError(f"{folder} is not yours alone. Name a folder in TRAINMARK_CACHE.")
    return folder
