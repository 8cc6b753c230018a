"""`trainmark`: its commands."""

import contextlib
import itertools
import re
import sys

from cyclopts import App, CycloptsError

from trainmark.cli.common import DEFAULT_PARAMETER
from trainmark.cli.exits import run_and_exit

# Import strings, so that a command loads only what it needs.
COMMANDS = {
    "run": "Run a benchmark: train (the default), input, allreduce, or a hardware test.",
    "suite": "Run a matrix of benchmarks from a file, or a built-in one.",
    "check": "Judge runs against gates: did it get slower?",
    "compare": "Compare two runs, two setups, or the hosts of a fleet.",
    "baseline": "Save runs as a baseline for gates.",
    "tune": "Search for the fastest valid settings.",
    "report": "Write one HTML page, or Markdown, about stored runs.",
    "cloud": "List or remove what trainmark started on EC2.",
    "watch": "Run any program under the monitors: trainmark watch -- COMMAND.",
    "import": "Make Results from saved logs of other programs.",
    "verify": "Show that several frameworks train the same network.",
    "results": "List, show and export stored runs.",
    "models": "List the built-in models.",
    "data": "Make or download a data set.",
    "info": "Show the machine and the software, and what is missing.",
    "completion": "Print a script that completes commands and flags in bash, zsh or fish.",
}


# Any other, a mistyped one too, was meant to measure: `check` must not judge the one before it.
_READ_ONLY = {*COMMANDS} - {"run", "suite", "watch", "import", "tune", "compare"}


def _version() -> str:
    import importlib.metadata

    return importlib.metadata.version("trainmark")


app = App(
    name="trainmark",
    help="How fast does it train, and can you trust that number? Start with `trainmark run`.",
    help_format="plaintext",
    version=_version,
    default_parameter=DEFAULT_PARAMETER,
)
for _name, _help in COMMANDS.items():
    _module = "import_logs" if _name == "import" else _name  # a keyword cannot name a module
    app.command(f"trainmark.cli.{_module}:command", name=_name, help=_help)


def _run_command() -> int | None:
    with _logged(sys.argv[1:]):
        command, bound, _ = app.parse_args(exit_on_error=False, print_error=False)
        status: int | None = command(*bound.args, **bound.kwargs)
    return status


def _logged(arguments: list[str]) -> contextlib.AbstractContextManager[object]:
    """The arguments may be what gets refused, so they are read here without a parser."""
    own = list(itertools.takewhile(lambda word: word != "--", arguments))
    flags = {word.partition("=")[0] for word in own}
    is_idle = not own or own[0] in _READ_ONLY or flags & {"--help", "-h", "--version", "--dry-run"}
    if is_idle or (own[0] == "compare" and not flags & {"--a", "--b"}):
        return contextlib.nullcontext()
    from trainmark.store import Store

    words = [part for word in own for part in re.split(r"(?<=^--results)=", word)]
    store = Store(next((b for a, b in itertools.pairwise(words) if a == "--results"), None))
    return (
        contextlib.nullcontext()
        if own[0] not in COMMANDS and store.is_unused_default
        else store.command()
    )


def main() -> None:
    run_and_exit("trainmark", _run_command, CycloptsError)
