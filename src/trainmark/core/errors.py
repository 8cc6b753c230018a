"""The errors that users see."""

import difflib
import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class UsageError(ValueError):
    """Bad options or input. The command line shows the message alone and exits with 2."""


class RunError(RuntimeError):
    """A run that something else depends on did not end well. The exit status is 3."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    """Name the nearest known spellings, or all of them when none is near."""
    names = sorted(known)
    near = sorted(
        difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.6), key=lambda n: (len(n), n)
    )
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {', '.join(names)}."
    return UsageError(f"Unknown {what} {name!r}. {hint}")


def import_optional(module: str, needed_for: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(
            f"{needed_for} needs {package}, which is not installed. Run `pip install {package}`, "
            f"or add `--with {package}`."
        ) from None


def require_hosts_agree(everyone: Sequence[Mapping[str, object]], whose: str) -> None:
    """The hosts of a job must all be asked for the same thing."""
    for index, theirs in enumerate(everyone):
        for key in sorted(everyone[0].keys() | theirs.keys()):
            if (value := theirs.get(key)) != (wanted := everyone[0].get(key)):
                where = f"{wanted} on {whose} 0, but {value} on {whose} {index}"
                raise UsageError(f"The hosts differ: {key} is {where}.")
