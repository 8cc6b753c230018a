"""`trainmark results export`."""

import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Annotated, Literal

from cyclopts import Parameter

from trainmark.cli.common import NOT_OK, Json, Results, warn
from trainmark.core.errors import UsageError
from trainmark.core.files import replacing
from trainmark.interop.export import WRITERS
from trainmark.store import Store
from trainmark.store.selection import RUNS_HELP, select_runs

Format = Annotated[
    Literal["json", "csv", "perfkit", "perfkit-csv"] | None,
    Parameter(help="Default: csv for an --output that ends in .csv, else json."),
]


def command(
    *runs: Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: all.")],
    format: Format = None,
    output: Annotated[Path | None, Parameter(help="A file. Default: standard output.")] = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Write runs as JSON or CSV, in our own form or in PerfKit Benchmarker's."""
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
