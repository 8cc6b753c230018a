"""`trainmark import`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from trainmark.cli.common import NOT_OK, Json, Results, print_json
from trainmark.report.summary import print_summary
from trainmark.report.text import console, printable
from trainmark.results.store import Store
from trainmark.workflows.importing import import_logs

Pattern = Annotated[
    str | None,
    Parameter(
        allow_leading_hyphen=True,
        help="A regular expression for a format of your own. Its first group, or the group named "
        "rate, is the samples/s of one window.",
    ),
]


def command(
    files: Annotated[list[Path], Parameter(help="Saved logs, plain or .gz.")],
    /,
    *,
    pattern: Pattern = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Make Results from other programs' logs."""
    imported = import_logs(files, Store(results), pattern)
    for each in imported:
        if not each.new:
            name = each.result.labels.get("log")
            console(errors=True).print(printable(f"{name} is already stored as {each.result.id}."))
    if json:
        print_json([each.result.to_dict() for each in imported])
    else:
        out = console()
        for index, each in enumerate(imported):
            if index:
                out.print()
            print_summary(out, each.result, each.folder)
    return 0 if all(each.result.status == "ok" for each in imported) else NOT_OK
