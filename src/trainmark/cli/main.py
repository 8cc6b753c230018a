"""`trainmark`: its commands."""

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


# After one of these is refused, `check` must not judge the runs of the command before it.
MEASURING = (["run"], ["suite"], ["watch"], ["import"], ["tune"])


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
    try:
        command, bound, _ = app.parse_args(exit_on_error=False, print_error=False)
        status: int | None = command(*bound.args, **bound.kwargs)
    except (Exception, KeyboardInterrupt) as error:
        if sys.argv[1:2] in MEASURING and not isinstance(error, BrokenPipeError):
            _note_refusal(sys.argv[2:])
        raise
    return status


def _note_refusal(arguments: list[str]) -> None:
    """The arguments may be what was refused, so they are read afresh."""
    import argparse

    from trainmark.results.store import Store

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--results", nargs="?")
    if "--dry-run" not in arguments:
        Store(parser.parse_known_args(arguments)[0].results).note_refusal()


def main() -> None:
    run_and_exit("trainmark", _run_command, CycloptsError)
