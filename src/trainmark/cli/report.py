"""`trainmark report`."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from trainmark.cli.common import Json, Results, print_json
from trainmark.cli.exits import warn
from trainmark.core.errors import UsageError
from trainmark.core.files import replacing
from trainmark.report.text import plural
from trainmark.store import Store
from trainmark.store.selection import RUNS_HELP, select_runs

DEFAULT_PAGE = Path("trainmark-report.html")

_OUTPUT_HELP = f"The file to write. Default: {DEFAULT_PAGE}, or standard output for Markdown."
_FORMAT_HELP = "markdown is a summary for a pull request. Default: by --output's ending, else html."


def command(
    *runs: Annotated[str, Parameter(help=f"{RUNS_HELP} Default: the whole store.")],
    output: Annotated[Path | None, Parameter(alias="-o", help=_OUTPUT_HELP)] = None,
    format: Annotated[Literal["html", "markdown"] | None, Parameter(help=_FORMAT_HELP)] = None,
    json: Json = False,
    results: Results = None,
) -> None:
    """Write one self-contained HTML page, or a Markdown summary, about stored runs."""
    format = format or ("markdown" if output and output.suffix.lower() == ".md" else "html")
    if output := output or (DEFAULT_PAGE if format == "html" else None):
        output = _check_output(output)
    problems: list[str] = []
    gc.disable()  # events hold no cycles, and looking for some takes a fifth of the time
    try:
        ids, text = _report(Store(results), runs, format, problems)
    finally:
        gc.enable()
        for problem in problems:
            warn(problem)
    if output:
        _write(output, text)
    if json:
        where = {"output": str(output)} if output else {"output": None, "text": text}
        print_json(where | {"runs": ids, "problems": problems})
    elif output:
        print(f"Wrote {output} with {plural(len(ids), 'run')}.")
    else:
        sys.stdout.buffer.write(text.encode())


def _report(
    store: Store, runs: Sequence[str], format: str, problems: list[str]
) -> tuple[list[str], str]:
    """The ids of the runs in it, and its text."""
    from trainmark.report.entries import entries_of

    entries = entries_of(select_runs(store, runs, problems.append), problems.append)
    if not entries and problems:
        raise UsageError("None of the runs can be read, so there is no report.")
    if not entries:
        raise UsageError(f"There are no runs in {store.path} yet. `trainmark run` makes one.")
    ids = [entry.result.id for entry in entries]
    if format == "markdown":
        from trainmark.report.entries import markdown

        return ids, markdown(entries, problems)
    from trainmark.report.html.page import page

    return ids, page(entries, problems)


def _check_output(output: Path) -> Path:
    output = output.expanduser()
    if output.exists() and not output.is_file():  # replacing a device or a pipe would destroy it
        raise UsageError(f"--output takes a file's name, and {output} is not a regular file.")
    if output.suffix.lower() in (".json", ".jsonl"):
        raise UsageError(f"A report is HTML or Markdown, so it is not written to {output}.")
    return output


def _write(output: Path, text: str) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output.resolve()) as partial:
            partial.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
