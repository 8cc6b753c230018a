"""`trainmark check`."""

import gc
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from trainmark.cli.common import (
    DIFFERS,
    INCONCLUSIVE,
    NOT_OK,
    OUTPUT,
    Json,
    Results,
    print_json,
    warn,
)
from trainmark.core.errors import RunError, UsageError
from trainmark.results.selection import RUNS_HELP
from trainmark.results.store import Store

VERDICT_STATUS = {"pass": 0, "fail": DIFFERS, "error": NOT_OK, "inconclusive": INCONCLUSIVE}

Runs = Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: the latest command's.")]
Junit = Annotated[str | None, Parameter(group=OUTPUT, help="Write the verdicts as JUnit XML.")]
Markdown = Annotated[str | None, Parameter(group=OUTPUT, help="Write the verdicts as Markdown.")]


def command(
    *runs: Runs,
    gates: Annotated[str, Parameter(help="A gate file, or a suite file that has gates.")],
    junit: Junit = None,
    markdown: Markdown = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Judge runs against gates. Exits with 0 (pass), 1 (fail), 3 (error) or 4 (inconclusive)."""
    from trainmark.analysis.gates import Judgement, Outcome
    from trainmark.report.gates import print_outcome, write_outcome
    from trainmark.report.text import console
    from trainmark.workflows.archive import chosen_runs
    from trainmark.workflows.gate_files import load_gates
    from trainmark.workflows.gating import judge

    gc.disable()  # a large store is millions of objects without cycles

    def unjudged(gate: str, error: Exception) -> Outcome:
        """Still an outcome, or CI would show an earlier one's files."""
        return Outcome([Judgement(gate=gate, metric=None, verdict="error", reason=str(error))], [])

    try:
        loaded, store = load_gates(Path(gates).expanduser()), Store(results)
        outcome = judge(chosen_runs(store, runs, warn), loaded, store, warn)
    except UsageError as error:
        write_outcome(unjudged("the input is sound", error), junit, markdown)
        raise
    except RunError as error:
        warn(str(error))
        outcome = unjudged("there are runs", error)
    if json:
        print_json(outcome.to_dict())
    else:
        print_outcome(console(), outcome)
    write_outcome(outcome, junit, markdown)
    return VERDICT_STATUS[outcome.verdict]
