"""`trainmark tune`."""

from typing import Annotated, Any

from cyclopts import Parameter

from trainmark.cli.common import Json, Results, add_flags, exit_status, print_json
from trainmark.spec.options import options_of
from trainmark.spec.train import CheckpointOptions, EvaluationOptions, TrainSpec

# A trial is one short run of training steps alone, which this command starts whole.
_LEFT_OUT = (
    *(CheckpointOptions.group, EvaluationOptions.group, "epochs", "trace", "explain"),
    *("each", "each_device", "hosts_count", "host_rank"),
)


def command(
    *,
    budget: Annotated[
        float, Parameter(help="Seconds for the search and the final measurement.")
    ] = 300.0,
    json: Json = False,
    results: Results = None,
    **options: Any,
) -> int:
    """Search for the fastest batch size, precision, layout, compilation and thread counts.

    Whichever of them you give stays fixed.
    """
    from trainmark.report.progress import showing_progress
    from trainmark.report.text import console
    from trainmark.report.tuning import print_tuned
    from trainmark.store import Store
    from trainmark.tune import tune

    store = Store(results)
    with showing_progress() as show:
        found = tune(options, budget, store, show)
    if json:
        print_json(found.to_dict())
    else:
        print_tuned(console(), found, store.path / found.result.id)
    return exit_status([found.result])


add_flags(
    command,
    [o for o in options_of(TrainSpec) if not o.hidden and not {o.group, o.key} & {*_LEFT_OUT}],
)
