"""Where trainmark keeps what it can rebuild."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The user's private cache folder, made on first use."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trainmark"
    folder = Path(os.environ.get("TRAINMARK_CACHE") or base).expanduser().absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
