"""The Python front end."""

import dataclasses
import os
import warnings
from collections.abc import Iterable
from typing import Any

from trainmark.core.result import Result
from trainmark.models import Graph, Node
from trainmark.report.notebook import render_table
from trainmark.report.progress import show_progress
from trainmark.runner import run_spec
from trainmark.spec import make_spec
from trainmark.store import Store
from trainmark.store.selection import select_runs

Result.render_html = render_table


def run(
    benchmark: str = "train",
    *,
    results: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Any:
    """Run a benchmark, store its Result in `results`, and return it; for a sweep, a list.

    Keywords are the command line's flags with underscores (`with_` for `--with`), and `model`
    may be a layer graph. Bad options or input raise UsageError; any other failure is the
    Result's `status`. Ctrl-C stores the steps so far, then raises KeyboardInterrupt.
    """
    with Store(results).script_command() as store:
        model = options.get("model")
        if isinstance(model, Node | Graph):
            graph = Graph.ending_in(model) if isinstance(model, Node) else model
            options |= {"model": f"graph-{graph.fingerprint[:8]}", "graph": graph.data}
        spec = make_spec(benchmark, options)
        with show_progress(spec.repeats, quiet) as listener:
            found = run_spec(spec, store, listener)
    if found[-1].status == "interrupted":
        raise KeyboardInterrupt
    return found if spec.is_sweep else found[0]


def load(
    *runs: str | os.PathLike[str], results: str | os.PathLike[str] | None = None
) -> list[Result]:
    """Stored Results, oldest first: all, or those that ids, paths or filters (model=lenet) name.

    A run in a store that cannot be read is a warning, and does not hide the others.
    """
    problems: list[str] = []
    found = select_runs(Store(results), [os.fspath(each) for each in runs], problems.append)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return [each.result for each in found]


def to_pandas(results: Result | Iterable[Result]) -> Any:
    """A DataFrame with a row for each Result. A run that is not ok has no figures in it."""
    import pandas

    from trainmark.interop.tables import HEADLINE, OWN, flat_row

    rows = [
        flat_row(each if each.status == "ok" else dataclasses.replace(each, metrics={}))
        for each in ([results] if isinstance(results, Result) else results)
    ]
    columns = dict.fromkeys([*OWN, *HEADLINE, *(name for row in rows for name in row)])
    frame = pandas.DataFrame(rows, columns=list(columns))
    return frame.assign(started=pandas.to_datetime(frame["started"], utc=True, format="ISO8601"))
