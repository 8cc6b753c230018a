"""`trainmark compare`."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from trainmark.cli.check import VERDICT_STATUS
from trainmark.cli.common import INTERRUPTED, Json, Results, print_json, warn
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.store import Store

if TYPE_CHECKING:
    from trainmark.compare.comparison import Comparison, Question

DEFAULT_BUDGET = "10m"

_WORDS = (
    "Two stored runs. With --fleet, any runs (default: your last command's). With --a and --b, "
    "what both share: [BENCHMARK] [OPTIONS] [-- COMMAND]."
)
Words = Annotated[str, Parameter(name="RUN", allow_leading_hyphen=True, help=_WORDS)]
Options = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def command(
    *words: Words,
    a: Annotated[Options, Parameter(help="The options of the old setup, in quotes.")] = None,
    b: Annotated[Options, Parameter(help="The options of the new setup, in quotes.")] = None,
    budget: Annotated[
        str | None, Parameter(help=f"For --a and --b: 90s, 1h. Default: {DEFAULT_BUDGET}.")
    ] = None,
    fleet: Annotated[bool, Parameter(help="Name the hosts and GPUs that stand out.")] = False,
    tolerance: Annotated[
        str | None, Parameter(help="How much worse B may be. Default: 3%.")
    ] = None,
    metric: Annotated[str, Parameter(help="What to compare.")] = "throughput",
    may_differ: Annotated[
        list[str] | None, Parameter(help="Work or hardware in which stored runs may differ.")
    ] = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Compare two runs, two setups, or the hosts of a fleet."""
    from trainmark.compare.comparison import Question, compare_stored
    from trainmark.gates.history import chosen_runs
    from trainmark.results.comparable import check_names
    from trainmark.stats.estimates import TOLERANCE, parse_share

    share = TOLERANCE if tolerance is None else parse_share(tolerance, "--tolerance")
    question, store = Question(metric, share, check_names(may_differ or [])), Store(results)
    if a is not None or b is not None:
        if fleet or may_differ:
            raise UsageError("--fleet and --may-differ are for stored runs, not for --a and --b.")
        seconds = _seconds(budget or DEFAULT_BUDGET)
        return _run_both(words, {"--a": a or "", "--b": b or ""}, question, seconds, store, json)
    if stray := "--budget" if budget else next((w for w in words if w.startswith("--")), None):
        raise UsageError(f"{stray} is no option for comparing stored runs. See --help.")
    if fleet:
        return _judge_fleet(chosen_runs(store, words, warn), question, json)
    if len(words) != 2:
        raise UsageError("Give two runs, or --a and --b, or --fleet. See --help.")
    old, new = (chosen_runs(store, [name], warn) for name in words)
    found = compare_stored(old, new, question)
    _show(found, json)
    # Single runs can fail no test, so without a tolerance only a large slowdown is no success.
    is_test = tolerance or found.interval == "between_runs" or found.may_be_much_worse
    return VERDICT_STATUS[found.verdict] if is_test else 0


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)?", text.strip().lower(), re.ASCII)
    if not found or not float(found[1]):
        raise UsageError(f"--budget takes a time such as 90, 90s, 10m or 1h, not {text!r}.")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[(found[2] or "s")[0]]


def _run_both(
    words: Sequence[str],
    sides: dict[str, str],
    question: "Question",
    budget: float,
    store: Store,
    json: bool,
) -> int:
    from trainmark.cli.sides import side_spec
    from trainmark.compare import pairs
    from trainmark.report.text import console, printable

    program = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    common = words[: len(words) - len(program)]
    a, b = (side_spec(common, program, text, flag) for flag, text in sides.items())
    out = console(errors=True)

    def tell(text: str) -> None:
        out.print(printable(text))

    found = pairs.compare_setups(a, b, question, budget, store, tell)
    _show(found, json)
    return INTERRUPTED if found.reason == pairs.INTERRUPTED else VERDICT_STATUS[found.verdict]


def _show(found: "Comparison", json: bool) -> None:
    from trainmark.report.comparisons import print_comparison
    from trainmark.report.text import console

    if json:
        print_json(found.to_dict())
    else:
        print_comparison(console(), found)


def _judge_fleet(results: list[Result], question: "Question", json: bool) -> int:
    from trainmark.compare.fleet import compare_fleet, fleet_verdict
    from trainmark.report.comparisons import print_fleet
    from trainmark.report.text import console

    members = compare_fleet(results, question)
    verdict = fleet_verdict(members)
    if json:
        outliers = [vars(each) for each in members if each.stands_out]
        print_json({"verdict": verdict, "outliers": outliers, "members": list(map(vars, members))})
    else:
        print_fleet(console(), members)
    return VERDICT_STATUS[verdict]
