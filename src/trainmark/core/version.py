"""What a Result records of trainmark itself."""

import functools
import importlib.metadata
import re
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.git import Repository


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
    flags = ("--always", "--dirty", "--abbrev=40", "--exclude=*")
    try:
        return Repository(package.parents[1]).git("describe", *flags)
    except UsageError:
        return None
