"""`trainmark results`."""

import sys
from typing import Annotated

from cyclopts import App, Parameter

from trainmark.cli.common import Json, Results, print_json
from trainmark.report.facts import print_facts
from trainmark.report.listing import print_list
from trainmark.report.monitors import print_monitors
from trainmark.report.summary import print_summary
from trainmark.report.text import console
from trainmark.results.store import Store, read_result

command = App(name="results")
command.command("trainmark.cli.export:command", name="export", help="Write runs as JSON or CSV.")


@command.command(name="list")
def list_runs(*, json: Json = False, results: Results = None) -> None:
    """List the stored runs, oldest first."""
    store = Store(results)
    found = list(store.results(warn=lambda text: print(f"trainmark: {text}", file=sys.stderr)))
    if json:
        print_json([result.to_dict() for result in found])
    elif found:
        print_list(console(), found)
    else:
        print(f"There are no runs in {store.path} yet. `trainmark run` makes one.")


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
    for name in ("labels", "data", "settings", "machine", "software"):
        print_facts(out, name.title(), getattr(result, name))
