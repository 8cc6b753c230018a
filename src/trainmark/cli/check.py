"""`trainmark check`, `trainmark baseline`, and the --gates of other commands."""

import contextlib
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from trainmark.cli.common import HELP_FLAGS, OUTPUT, Json, Results, parse_seconds, print_json
from trainmark.cli.exits import DIFFERS, INCONCLUSIVE, NOT_OK, warn
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Result
from trainmark.store import Store
from trainmark.store.selection import RUNS_HELP, read_runs

if TYPE_CHECKING:
    from trainmark.gates.model import Outcome


VERDICT_STATUS = {"pass": 0, "fail": DIFFERS, "error": NOT_OK, "inconclusive": INCONCLUSIVE}

Runs = Annotated[str, Parameter(name="RUN", help=f"{RUNS_HELP} Default: your last command's.")]
Gates = Annotated[
    str | None,
    Parameter(group=OUTPUT, help="Check the results against this gate file, as `check` does."),
]
Junit = Annotated[str | None, Parameter(group=OUTPUT, help="Write the verdicts as JUnit XML.")]
Markdown = Annotated[str | None, Parameter(group=OUTPUT, help="Write the verdicts as Markdown.")]

baseline = App(name="baseline", help_flags=HELP_FLAGS)


def command(
    *runs: Runs,
    gates: Annotated[str, Parameter(help="A gate file, or a suite file that has gates.")],
    rerun: Annotated[
        str | None,
        Parameter(help="Measure inconclusive runs again, within this time, such as 10m."),
    ] = None,
    junit: Junit = None,
    markdown: Markdown = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Check runs against gates. Exits with 0 (pass), 1 (fail), 3 (error) or 4 (inconclusive)."""
    from trainmark.gates.history import chosen_runs

    gc.disable()  # a large store is millions of objects without cycles
    store = Store(results)
    checker = GateChecker(gates, junit, markdown)
    outcome = checker.judge(store, lambda: chosen_runs(store, runs, warn), rerun)
    if json:
        print_json(outcome.to_dict())
    return checker.show(outcome, None if json else "stdout")


@dataclass
class VerdictFiles:
    """They always hold this command's outcome, or CI would show an earlier one's."""

    junit: str | None
    markdown: str | None

    def write(self, outcome: "Outcome") -> None:
        from trainmark.report.gates import write_outcome

        write_outcome(outcome, self.junit, self.markdown)

    @contextlib.contextmanager
    def record_errors(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, RunError, KeyboardInterrupt) as error:
            self.write(_error_outcome("valid input", error))
            raise


class GateChecker(VerdictFiles):
    def __init__(self, file: str, junit: str | None, markdown: str | None) -> None:
        from trainmark.gates.files import load_gates

        super().__init__(junit, markdown)
        with self.record_errors():
            self._gates = load_gates(Path(file).expanduser())

    def judge(
        self, store: Store, runs: Callable[[], list[Result]], rerun: str | None = None
    ) -> "Outcome":
        from trainmark.gates.judge import judge

        with self.record_errors():
            budget = None if rerun is None else parse_seconds(rerun, "--rerun")
            try:
                outcome = judge(chosen := runs(), self._gates, store, warn)
            except RunError as error:
                warn(str(error))
                return _error_outcome("runs to check", error)
            if budget is None:
                return outcome
            from trainmark.compare.rerun import rerun_inconclusive

            gc.enable()
            return rerun_inconclusive(outcome, chosen, self._gates, budget, store, warn)

    def show(self, outcome: "Outcome", stream: Literal["stdout", "stderr"] | None) -> int:
        from trainmark.report.gates import print_outcome
        from trainmark.report.text import console

        if stream:
            print_outcome(console(errors=stream == "stderr"), outcome)
        self.write(outcome)
        return VERDICT_STATUS[outcome.verdict]


def _error_outcome(gate: str, error: BaseException) -> "Outcome":
    from trainmark.gates.model import Judgement, Outcome

    reason = str(error) or "The command was interrupted."
    return Outcome([Judgement(gate=gate, metric=None, verdict="error", reason=reason)], [])


def with_gates(
    measure: Callable[[], int],
    store: Store,
    files: tuple[str | None, str | None, str | None],
    to_stderr: bool,
) -> int:
    """Measure, and judge by --gates if it is given. `files` are --gates, --junit and --markdown."""
    gates, junit, markdown = files
    if gates is None:
        if junit or markdown:
            raise UsageError("--junit and --markdown write verdicts, so they need --gates.")
        return measure()
    checker = GateChecker(gates, junit, markdown)
    with checker.record_errors():
        status = measure()
    if not (ids := store.commands.own_runs()):  # only the first host of a job has its Result
        return status
    outcome = checker.judge(store, lambda: read_runs(store, ids, warn))
    print(file=sys.stderr if to_stderr else sys.stdout)
    verdict = checker.show(outcome, "stderr" if to_stderr else "stdout")
    return status or verdict


@baseline.command
def save(
    file: Annotated[str, Parameter(help="The baseline file to write, such as baseline.json.")],
    /,
    *runs: Runs,
    note: Annotated[str | None, Parameter(help="Why these runs are the baseline.")] = None,
    replace: Annotated[bool, Parameter(help="Overwrite an earlier baseline.")] = False,
    json: Json = False,
    results: Results = None,
) -> None:
    """Save runs, with their settings, machine and software, as a baseline for gates."""
    from trainmark.gates.baselines import save_baseline
    from trainmark.gates.history import chosen_runs
    from trainmark.report.text import printable
    from trainmark.results.comparable import comparison_key, contents_key, software_key
    from trainmark.stats.estimates import MIN_PROCESSES

    chosen = chosen_runs(Store(results), runs, warn)
    document = save_baseline(Path(file).expanduser(), chosen, note, replace)
    processes = Counter(
        (comparison_key(run), contents_key(run), software_key(run))
        for run in chosen
        for _ in range(len(run.repeats) or 1)
    )
    if few := sum(count < MIN_PROCESSES for count in processes.values()):
        warn(
            f"{few} setup(s) have fewer than {MIN_PROCESSES} processes, so no gate can pass "
            "against them. Measure with --repeats 5 or more."
        )
    if json:
        print_json(document)
    else:
        print(printable(f"Saved {len(chosen)} run(s) of {processes.total()} processes in {file}."))
