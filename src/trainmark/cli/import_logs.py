"""`trainmark import`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from trainmark.cli.common import NOT_OK, Json, Results, print_json, warn
from trainmark.interop.importing import import_logs
from trainmark.report.listing import listing
from trainmark.report.summary import print_summary
from trainmark.report.text import console
from trainmark.store import Store

_MOST_SUMMARIES = 10

Pattern = Annotated[
    str | None,
    Parameter(
        allow_leading_hyphen=True,
        help="A regular expression for a format of your own. Its first group, or the group named "
        "rate, is the samples/s of one window.",
    ),
]


def command(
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
    """Make Results from other programs' logs, or store exported ones."""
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
        print(listing(each.result for each in imported), end="")
    else:
        out = console()
        for index, each in enumerate(imported):
            if index:
                out.print()
            print_summary(out, each.result, each.folder)
    return 0 if all(each.result.status == "ok" for each in imported) else NOT_OK
