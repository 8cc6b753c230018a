"""`trainmark run`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cyclopts import App

from trainmark.cli.check import Gates, Junit, Markdown, with_gates
from trainmark.cli.common import (
    Json,
    Results,
    add_flags,
    measure_and_show,
    print_json,
    warn,
)
from trainmark.core.result import Result
from trainmark.spec import LISTED_BENCHMARKS, make_spec, spec_type


def _command_for(benchmark: str) -> Callable[..., int]:
    def run(
        *,
        gates: Gates = None,
        junit: Junit = None,
        markdown: Markdown = None,
        json: Json = False,
        results: Results = None,
        **options: Any,
    ) -> int:
        from trainmark.report.progress import showing_progress
        from trainmark.runner import run_spec
        from trainmark.store import Store

        store = Store(results)

        def run_and_show() -> int:
            spec = make_spec(benchmark, options)

            def measure() -> list[Result]:
                with showing_progress(spec.repeats) as show:
                    return run_spec(spec, store, show)

            return measure_and_show(
                measure, lambda found: _show(found, store.path, spec.is_sweep, json)
            )

        return with_gates(run_and_show, store, (gates, junit, markdown), to_stderr=json)

    run.__doc__ = spec_type(benchmark).__doc__
    add_flags(run, spec_type(benchmark).offered_options())
    return run


def _show(found: list[Result], store: Path, is_sweep: bool, json: bool) -> None:
    from trainmark.report.summary import print_summary
    from trainmark.report.sweep import print_sweep
    from trainmark.report.text import console

    # Other hosts print nothing, so that a launcher's merged output is one Result.
    leads = not found[0].spec.get("host_rank")
    for result in found:
        if result.error and (json or is_sweep or not leads):
            place = f"{result.spec['host'][0]}: " if result.spec.get("each") else ""
            warn(f"{place}{result.status}: {result.error}")
    if leads and json:
        print_json([result.to_dict() for result in found] if is_sweep else found[0].to_dict())
    elif leads and is_sweep:
        print_sweep(console(), found, store)
    elif leads:
        print_summary(console(), found[0], store / found[0].id)


def __getattr__(name: str) -> Callable[..., int]:
    """Each benchmark's command, so that only the chosen one's flags are built."""
    if name not in LISTED_BENCHMARKS:
        raise AttributeError(name)
    return _command_for(name)


command = App(name="run", usage="Usage: trainmark run [BENCHMARK] [OPTIONS]")
command.default(_command_for("train"))
for _name in LISTED_BENCHMARKS:
    command.command(f"{__name__}:{_name}", name=_name, help=spec_type(_name).__doc__)
