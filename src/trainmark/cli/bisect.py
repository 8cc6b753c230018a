"""`trainmark bisect`."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from trainmark.cli.common import Json, Results, parse_seconds, print_json
from trainmark.cli.compare import print_progress, side_spec, split_program
from trainmark.cli.exits import INCONCLUSIVE, INTERRUPTED, NOT_OK
from trainmark.store import Store

if TYPE_CHECKING:
    from trainmark.compare.bisect import Bisection

_STATUS = {"found": 0, "no_slowdown": 1, "error": NOT_OK, "inconclusive": INCONCLUSIVE}
_WORDS = "What to measure, as for `run` or `watch`: [BENCHMARK] [OPTIONS] [-- COMMAND]."
_LISTED_CANDIDATES = 10


def command(
    good: Annotated[str, Parameter(help="A commit that is fast.")],
    bad: Annotated[str, Parameter(help="A later commit that is slow.")],
    /,
    *words: Annotated[str, Parameter(name="OPTIONS", allow_leading_hyphen=True, help=_WORDS)],
    budget: Annotated[str, Parameter(help="Time limit for the whole search.")] = "1h",
    tolerance: Annotated[str, Parameter(help="Largest slowdown that does not count.")] = "3%",
    metric: Annotated[str, Parameter(help="The metric to compare.")] = "throughput",
    json: Json = False,
    results: Results = None,
) -> int:
    """Find the first slow commit between two."""
    from trainmark.compare.bisect import bisect_commits
    from trainmark.compare.comparison import Question
    from trainmark.stats.estimates import parse_share

    question = Question(metric, parse_share(tolerance, "--tolerance"))
    spec, seconds = side_spec(*split_program(words), "", ""), parse_seconds(budget, "--budget")
    found = bisect_commits(spec, good, bad, question, seconds, Store(results), print_progress)
    if json:
        print_json(found.to_dict())
    else:
        _print_bisection(found)
    return INTERRUPTED if found.was_interrupted else _STATUS[found.verdict]


def _print_bisection(found: "Bisection") -> None:
    from trainmark.report.text import console, number, table

    rows: list[list[object]] = [["Verdict", f"{found.verdict.replace('_', ' ')}. {found.reason}"]]
    if found.first_bad_commit:
        rows.insert(0, ["First slow commit", f"{found.first_bad_commit} {found.subject}"])
        assert found.comparison
        value, low, high = (number(each, 4) for each in vars(found.comparison.ratio).values())
        rows.append(["It runs at", f"{value} times its parent's speed ({low} to {high})"])
    if names := [f"{commit:.10}" for commit in found.candidates]:
        is_long = len(names) > _LISTED_CANDIDATES
        text = f"{len(names)} commits, {names[0]} to {names[-1]}" if is_long else ", ".join(names)
        rows.append(["Candidates", text])
    rows += [["Skipped", f"{each.commit:.10}: {each.reason}"] for each in found.skipped]
    console().print(table(["", ""], rows))
