"""`trainmark run` and `trainmark tune`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from trainmark.cli.check import Gates, Junit, Markdown, with_gates
from trainmark.cli.common import (
    HELP_FLAGS,
    Json,
    Results,
    add_flags,
    exit_status,
    measure_and_show,
    print_json,
)
from trainmark.cli.exits import warn
from trainmark.core.result import Result
from trainmark.spec import LISTED_BENCHMARKS, make_spec, spec_type
from trainmark.spec.options import options_of
from trainmark.spec.train import CheckpointOptions, EvaluationOptions, TrainSpec

# A trial is one short run of training steps alone, which this command starts whole.
_NOT_FOR_TUNE = (
    *(CheckpointOptions.group, EvaluationOptions.group, "epochs", "trace", "explain"),
    *("each", "each_device", "hosts_count", "host_rank"),
)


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
        from trainmark.report.progress import show_progress
        from trainmark.runner import run_spec
        from trainmark.store import Store

        store = Store(results)

        def run_and_show() -> int:
            spec = make_spec(benchmark, options)

            def measure() -> list[Result]:
                with show_progress(spec.repeats) as listener:
                    return run_spec(spec, store, listener)

            return measure_and_show(
                measure, lambda found: _show(found, store.path, spec.is_sweep, json)
            )

        return with_gates(run_and_show, store, (gates, junit, markdown), to_stderr=json)

    run.__doc__ = spec_type(benchmark).__doc__
    add_flags(run, spec_type(benchmark).offered_options())
    return run


def _show(found: list[Result], store: Path, is_sweep: bool, json: bool) -> None:
    from trainmark.report.summary import print_summary
    from trainmark.report.tables import print_sweep
    from trainmark.report.text import console

    # Other hosts print nothing, so that a launcher's merged output is one Result.
    is_first_host = not found[0].spec.get("host_rank")
    for result in found:
        if result.error and (json or is_sweep or not is_first_host):
            host = f"{result.spec.host[0]}: " if result.spec.get("each") else ""
            warn(f"{host}{result.status}: {result.error}")
    if is_first_host and json:
        print_json([result.to_dict() for result in found] if is_sweep else found[0].to_dict())
    elif is_first_host and is_sweep:
        print_sweep(console(), found, store)
    elif is_first_host:
        print_summary(console(), found[0], store / found[0].id)


def _tune(
    *,
    budget: Annotated[
        float, Parameter(help="Time limit in seconds, including the final measurement.")
    ] = 300.0,
    json: Json = False,
    results: Results = None,
    **options: Any,
) -> int:
    """Search for the fastest batch size, precision, layout, compilation and thread counts.

    For a language model, also recomputation, sharding and tensor parallelism. Any of these that
    you set stays fixed.
    """
    from trainmark.report.progress import show_progress
    from trainmark.report.text import console
    from trainmark.report.tuning import print_tuned
    from trainmark.store import Store
    from trainmark.tune import tune

    store = Store(results)
    with show_progress() as listener:
        found = tune(options, budget, store, listener)
    if json:
        print_json(found.to_dict())
    else:
        print_tuned(console(), found, store.path / found.result.id)
    return exit_status([found.result])


def __getattr__(name: str) -> Callable[..., int]:
    """`tune` and each benchmark's command, so that only the chosen one's flags are built."""
    if name == "tune":
        offered = (each for each in options_of(TrainSpec) if not each.hidden)
        add_flags(_tune, [o for o in offered if not {o.group, o.key} & {*_NOT_FOR_TUNE}])
        return _tune
    if name not in LISTED_BENCHMARKS:
        raise AttributeError(name)
    return _command_for(name)


command = App(name="run", usage="Usage: trainmark run [BENCHMARK] [OPTIONS]", help_flags=HELP_FLAGS)
command.default(_command_for("train"))
for _name in LISTED_BENCHMARKS:
    command.command(f"{__name__}:{_name}", name=_name, help=spec_type(_name).__doc__)
