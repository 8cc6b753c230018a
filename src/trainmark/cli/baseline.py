"""`trainmark baseline`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from trainmark.cli.check import Runs
from trainmark.cli.common import Json, Results, print_json, warn
from trainmark.store import Store

command = App(name="baseline")


@command.command
def save(
    file: Annotated[str, Parameter(help="The baseline file to write, such as baseline.json.")],
    /,
    *runs: Runs,
    note: Annotated[str | None, Parameter(help="Why these runs are the baseline.")] = None,
    replace: Annotated[bool, Parameter(help="Write over an earlier baseline.")] = False,
    json: Json = False,
    results: Results = None,
) -> None:
    """Save runs, with their settings, machine and software, as a baseline for gates."""
    from trainmark.gates.baselines import save_baseline
    from trainmark.gates.history import chosen_runs
    from trainmark.report.text import printable
    from trainmark.results.comparable import comparison_key, contents_key, software_key
    from trainmark.stats.estimates import FEWEST_PROCESSES

    chosen = chosen_runs(Store(results), runs, warn)
    document = save_baseline(Path(file).expanduser(), chosen, note, replace)
    processes = Counter(
        (comparison_key(run), contents_key(run), software_key(run))
        for run in chosen
        for _ in run.repeats or [{}]
    )
    if few := sum(count < FEWEST_PROCESSES for count in processes.values()):
        warn(
            f"{few} setup(s) have fewer than {FEWEST_PROCESSES} processes, so no gate can pass "
            "against them. Measure with --repeats 5 or more."
        )
    if json:
        print_json(document)
    else:
        print(printable(f"Saved {len(chosen)} run(s) of {processes.total()} processes in {file}."))
