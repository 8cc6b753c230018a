"""`trainmark results` and `trainmark import`."""

import contextlib
import gc
import io
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Annotated, Literal

from cyclopts import App, Parameter

from trainmark.cli.common import HELP_FLAGS, Json, Results, print_json
from trainmark.cli.exits import NOT_OK, warn
from trainmark.core.errors import UsageError
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.report.summary import print_monitors, print_summary
from trainmark.report.tables import format_run_list, format_stored_runs
from trainmark.report.text import console, print_facts
from trainmark.store import Store, read_result
from trainmark.store.selection import RUNS_HELP, is_filter, matching_names, select_runs

command = App(name="results", help_flags=HELP_FLAGS)

_MOST_SUMMARIES = 10

Pattern = Annotated[
    str | None,
    Parameter(
        allow_leading_hyphen=True,
        help="A regular expression for a format of your own. Its first group, or the group named "
        "rate, is the samples/s of one window.",
    ),
]

Format = Annotated[
    Literal["json", "csv", "perfkit", "perfkit-csv"] | None,
    Parameter(help="Default: csv for an --output that ends in .csv, else json."),
]


@command.command(name="list")
def list_runs(
    *runs: Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: all.")],
    json: Json = False,
    results: Results = None,
) -> None:
    """List the stored runs, oldest first."""
    gc.disable()  # a large store is millions of objects without cycles
    store = Store(results)

    def found() -> Iterable[Result]:
        return (
            [run.result for run in select_runs(store, runs, warn)] if runs else store.results(warn)
        )

    if json:
        from trainmark.interop.export import write_json

        write_json(sys.stdout, found())
    elif all(map(is_filter, runs)):
        names = matching_names(store, runs, warn) if runs else None
        nothing = f"There are no runs in {store.path} yet. `trainmark run` makes one.\n"
        sys.stdout.write(format_stored_runs(store, names, warn) or nothing)
    else:
        sys.stdout.write(format_run_list(found()))


@command.command
def show(
    run: Annotated[
        str, Parameter(help="An id or part of one, a run's folder, or latest.")
    ] = "latest",
    /,
    *,
    json: Json = False,
    results: Results = None,
) -> None:
    """Show one run, with its settings, machine and software."""
    folder = Store(results).find(run)
    result = read_result(folder)
    if json:
        print_json(result.to_dict())
        return
    out = console()
    print_summary(out, result, folder)
    print_monitors(out, result)
    for name in ("labels", "source", "model", "data", "settings", "machine", "software"):
        print_facts(out, name.title(), getattr(result, name))


def import_runs(
    files: Annotated[
        list[Path],
        Parameter(help="Saved logs, PerfKit's JSON lines or a JSON export; plain or .gz."),
    ],
    /,
    *,
    pattern: Pattern = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Import results from other programs' logs, or from an export."""
    from trainmark.interop.importing import import_logs

    imported = import_logs(files, Store(results), pattern)
    if old := [each.result.id for each in imported if not each.new]:
        warn(
            f"One run is already stored as {old[0]}."
            if len(old) == 1
            else f"{len(old):,} runs are already stored."
        )
    for each in imported:
        if each.differs:
            warn(f"{each.result.id} differs from the stored run with that id, which stays.")
    if json:
        print_json([each.result.to_dict() for each in imported])
    elif len(imported) > _MOST_SUMMARIES:
        print(format_run_list(each.result for each in imported), end="")
    else:
        out = console()
        for index, each in enumerate(imported):
            if index:
                out.print()
            print_summary(out, each.result, each.folder)
    return 0 if all(each.result.status == "ok" for each in imported) else NOT_OK


@command.command(name="export")
def export_runs(
    *runs: Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: all.")],
    format: Format = None,
    output: Annotated[Path | None, Parameter(help="A file. Default: standard output.")] = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Write runs as JSON or CSV, in our own form or in PerfKit Benchmarker's."""
    from trainmark.interop.export import WRITERS

    if json and format not in (None, "json"):
        raise UsageError(f"--json contradicts --format {format}. Drop one.")
    if json and output:
        raise UsageError("--json prints the runs, so --output cannot apply. Drop one.")
    write = WRITERS[format or ("csv" if output and output.suffix.lower() == ".csv" else "json")]
    store = Store(results)
    unreadable: list[str] = []
    found = [run.result for run in select_runs(store, runs, unreadable.append)]
    for text in unreadable:
        warn(text)
    if not found:
        warn(f"There are no runs in {store.path}.")
    if output:
        _save(output.expanduser(), lambda out: write(out, found))
        warn(f"Wrote {len(found):,} run(s) to {output}.")
    else:
        assert isinstance(sys.stdout, io.TextIOWrapper)
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        write(sys.stdout, found)
    return NOT_OK if unreadable else 0


def _save(file: Path, write: Callable[[IO[str]], None]) -> None:
    is_special = file.exists() and not file.is_file()  # a pipe or a device must not be replaced
    try:
        with (
            contextlib.nullcontext(file) if is_special else replacing(file.resolve()) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as out,
        ):
            write(out)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from None
