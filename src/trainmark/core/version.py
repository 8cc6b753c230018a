"""What a Result records of trainmark itself."""

import functools
import importlib.metadata
import re
import subprocess
from pathlib import Path


@functools.cache
def trainmark_facts() -> dict[str, str | None]:
    version = importlib.metadata.version("trainmark")
    built_from = re.search(r"\+g([0-9a-f]+)", version)
    return {"trainmark": version, "commit": _checkout_commit() or (built_from and built_from[1])}


def _checkout_commit() -> str | None:
    """An editable install keeps the version that it was installed with, so ask git."""
    package = Path(__file__).parents[1]
    if package.parent.name != "src" or not (package.parents[1] / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=package, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None
