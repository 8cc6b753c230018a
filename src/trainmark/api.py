"""The Python front end."""

import os
from typing import Any

from trainmark.core.specs import make_spec
from trainmark.models import Graph, Node
from trainmark.report.progress import showing_progress
from trainmark.results.store import Store
from trainmark.workflows.running import run_spec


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
    model = options.get("model")
    if isinstance(model, Node | Graph):
        graph = Graph.ending_in(model) if isinstance(model, Node) else model
        options |= {"model": f"graph-{graph.fingerprint[:8]}", "graph": graph.data}
    spec = make_spec(benchmark, options)
    with showing_progress(spec.repeats, quiet) as show:
        found = run_spec(spec, Store(results), show)
    if found[-1].status == "interrupted":
        raise KeyboardInterrupt
    return found if spec.is_sweep else found[0]
