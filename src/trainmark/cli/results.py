"""`trainmark results`."""

import gc
import sys
from collections.abc import Iterable
from typing import Annotated

from cyclopts import App, Parameter

from trainmark.cli.common import Json, Results, print_json, warn
from trainmark.core.result import Result
from trainmark.report.facts import print_facts
from trainmark.report.listing import listing
from trainmark.report.monitors import print_monitors
from trainmark.report.summary import print_summary
from trainmark.report.text import console
from trainmark.store import Store, naming_damage, read_result
from trainmark.store.selection import RUNS_HELP, select_runs

command = App(name="results")
command.command("trainmark.cli.export:command", name="export", help="Write runs as JSON or CSV.")


@command.command(name="list")
def list_runs(
    *runs: Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: all.")],
    json: Json = False,
    results: Results = None,
) -> None:
    """List the stored runs, oldest first."""
    gc.disable()  # a large store is millions of objects without cycles
    store = Store(results)
    found: Iterable[Result] = (
        [run.result for run in select_runs(store, runs, warn)]
        if runs
        else store.results(warn, brief=not json)
    )
    if json:
        from trainmark.interop.export import write_json

        write_json(sys.stdout, found)
    else:
        nothing = f"There are no runs in {store.path} yet. `trainmark run` makes one.\n"
        sys.stdout.write(listing(found) or nothing)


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
    with naming_damage(result):
        print_summary(out, result, folder)
        print_monitors(out, result)
    for name in ("labels", "source", "model", "data", "settings", "machine", "software"):
        print_facts(out, name.title(), getattr(result, name))
