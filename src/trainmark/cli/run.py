"""`trainmark run`."""

from collections.abc import Callable
from typing import Any

from cyclopts import App

from trainmark.cli.common import INTERRUPTED, NOT_OK, Json, Results, add_flags, print_json
from trainmark.core.options import options_of
from trainmark.core.specs import LISTED_BENCHMARKS, make_spec, spec_type


def _command_for(benchmark: str) -> Callable[..., int]:
    def run(*, json: Json = False, results: Results = None, **options: Any) -> int:
        from trainmark.report.progress import showing_progress
        from trainmark.report.summary import print_summary
        from trainmark.report.text import console, printable
        from trainmark.results.store import Store
        from trainmark.workflows.measure import measure

        spec, store = make_spec(benchmark, options), Store(results)
        with showing_progress(spec.repeats) as show:
            result = measure(spec, store, show)
        if json:
            print_json(result.to_dict())
            if result.error:
                console(errors=True).print(printable(f"trainmark: {result.status}: {result.error}"))
        else:
            print_summary(console(), result, store.path / result.id)
        return {"ok": 0, "interrupted": INTERRUPTED}.get(result.status, NOT_OK)

    run.__doc__ = spec_type(benchmark).__doc__
    add_flags(run, [each for each in options_of(spec_type(benchmark)) if not each.hidden])
    return run


command = App(name="run")
command.default(_command_for("train"))
for _benchmark in LISTED_BENCHMARKS:
    command.command(_command_for(_benchmark), name=_benchmark)
