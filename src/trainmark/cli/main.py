"""`trainmark`: its commands."""

import contextlib
import itertools
import re
import sys
from collections.abc import Callable
from typing import Literal

from cyclopts import App, CycloptsError

from trainmark.cli.common import DEFAULT_PARAMETER, HELP_FLAGS
from trainmark.cli.exits import run_and_exit
from trainmark.core.errors import UsageError

# Each command's code and its help. These are import strings, so that it loads only what it needs.
COMMANDS = {
    "run": (
        "run:command",
        "Run a benchmark: train (the default), input, allreduce, or a hardware test.",
    ),
    "suite": ("suite:command", "Run a matrix of benchmarks from a file, or a built-in one."),
    "check": ("check:command", "Check runs against gates: did it get slower?"),
    "compare": ("compare:command", "Compare two runs, two setups, or the hosts of a fleet."),
    "bisect": ("bisect:command", "Find the first slow commit between two."),
    "baseline": ("check:baseline", "Save runs as a baseline for gates."),
    "tune": ("run:tune", "Search for the fastest valid settings."),
    "plan": ("plan:command", "Estimate a run's memory without a GPU: will it fit?"),
    "report": ("report:command", "Write an HTML or Markdown report on stored runs."),
    "cloud": ("cloud:command", "List or remove what trainmark started on EC2."),
    "watch": ("watch:command", "Monitor any program: trainmark watch -- COMMAND."),
    "import": ("results:import_runs", "Import results from other programs' logs."),
    "verify": (
        "compare:verify_frameworks",
        "Check that several frameworks train the same network.",
    ),
    "results": ("results:command", "List, show and export stored runs."),
    "models": ("models:command", "List the built-in models."),
    "data": ("data:command", "Generate or download a data set."),
    "info": ("info:command", "Show the machine and the software, and what is missing."),
    "completion": ("main:print_completion", "Print a completion script for bash, zsh or fish."),
}

# Any other, a mistyped one too, was meant to measure: `check` must not judge the one before it.
_READ_ONLY = {*COMMANDS} - {"run", "suite", "watch", "import", "tune", "compare", "bisect"}


def _version() -> str:
    import importlib.metadata

    return importlib.metadata.version("trainmark")


app = App(
    name="trainmark",
    help="How fast does it train, and can you trust that number? Start with `trainmark run`.",
    help_format="plaintext",
    help_flags=HELP_FLAGS,
    version=_version,
    default_parameter=DEFAULT_PARAMETER,
)
for _name, (_code, _help) in COMMANDS.items():
    app.command(f"trainmark.cli.{_code}", name=_name, help=_help)


def _run_command() -> int | None:
    arguments = sys.argv[1:]
    own = list(itertools.takewhile(lambda word: word != "--", arguments))  # not a watched program's
    with _command_log(own):
        try:
            command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
            if command == app.help_print:
                return _print_help(own, lambda: command(*bound.args, **bound.kwargs))
            status: int | None = command(*bound.args, **bound.kwargs)
        except (CycloptsError, UsageError) as error:
            from trainmark.cli.hints import explain_error

            if message := explain_error(error, arguments):
                raise UsageError(message) from None
            raise
    return status


def _print_help(own: list[str], print_panels: Callable[[], None]) -> int:
    from trainmark.cli.short_help import ShortHelp

    app.help_formatter = short = ShortHelp.for_arguments(own)
    print_panels()
    if short:
        print(short.footer())
    return 0


def _command_log(own: list[str]) -> contextlib.AbstractContextManager[object]:
    """The arguments may be what gets refused, so they are read here without a parser."""
    flags = {word.partition("=")[0] for word in own}
    is_idle = not own or own[0] in _READ_ONLY or flags & {*HELP_FLAGS, "--version", "--dry-run"}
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


def print_completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes trainmark's commands and flags in this shell."""
    print(app.generate_completion(shell=shell))
    if shell == "bash":  # or it would no longer complete the paths that flags such as --data take
        print("compopt -o default trainmark")
