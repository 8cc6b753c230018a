"""`trainmark compare` and `trainmark verify`."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from trainmark.cli.check import VERDICT_STATUS, Junit, Markdown, VerdictFiles
from trainmark.cli.common import (
    DEFAULT_PARAMETER,
    Json,
    Results,
    add_flags,
    parse_seconds,
    print_json,
)
from trainmark.cli.exits import DIFFERS, INTERRUPTED, warn
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.spec import LISTED_BENCHMARKS, make_spec, spec_type
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec
from trainmark.store import Store

if TYPE_CHECKING:
    from trainmark.compare.comparison import Comparison, Question
    from trainmark.compare.verify import Verification


DEFAULT_BUDGET = "10m"

_WORDS = (
    "Two stored runs. With --fleet, any runs (default: your last command's). With --a and --b, "
    "what both setups share: [BENCHMARK] [OPTIONS] [-- COMMAND]."
)
Words = Annotated[str, Parameter(name="RUN", allow_leading_hyphen=True, help=_WORDS)]
Options = Annotated[str | None, Parameter(allow_leading_hyphen=True)]

_MERGED = ("env", "label")  # any other option of a side replaces the common one

_VERIFY_OPTIONS = (
    "model",
    "dataset",
    "image_size",
    "sequence_length",
    "layers",
    "classes",
    "device",
    "seed",
    "env",
)


def command(
    *words: Words,
    a: Annotated[Options, Parameter(help="The options of the old setup, in quotes.")] = None,
    b: Annotated[Options, Parameter(help="The options of the new setup, in quotes.")] = None,
    budget: Annotated[
        str | None,
        Parameter(
            help=f"Time limit for --a and --b, such as 90s or 1h. Default: {DEFAULT_BUDGET}."
        ),
    ] = None,
    fleet: Annotated[bool, Parameter(help="Find the hosts and GPUs that are outliers.")] = False,
    tolerance: Annotated[
        str | None, Parameter(help="Largest slowdown of B that still passes. Default: 3%.")
    ] = None,
    metric: Annotated[str, Parameter(help="The metric to compare.")] = "throughput",
    may_differ: Annotated[
        list[str] | None,
        Parameter(help="An option or hardware fact that may differ between stored runs."),
    ] = None,
    junit: Junit = None,
    markdown: Markdown = None,
    json: Json = False,
    results: Results = None,
) -> int:
    """Compare two runs, two setups, or the hosts of a fleet."""
    from trainmark.compare.comparison import Question, compare_stored
    from trainmark.gates.history import chosen_runs
    from trainmark.results.comparable import check_names
    from trainmark.stats.estimates import TOLERANCE, parse_share

    files = VerdictFiles(junit, markdown)
    with files.record_errors():
        share = TOLERANCE if tolerance is None else parse_share(tolerance, "--tolerance")
        question, store = Question(metric, share, check_names(may_differ or [])), Store(results)
        if a is not None or b is not None:
            if fleet or may_differ:
                raise UsageError(
                    "--fleet and --may-differ are for stored runs, not for --a and --b."
                )
            seconds = parse_seconds(budget or DEFAULT_BUDGET, "--budget")
            found = _run_both(words, {"--a": a or "", "--b": b or ""}, question, seconds, store)
            _show(found, files, json)
            return INTERRUPTED if found.was_interrupted else VERDICT_STATUS[found.verdict]
        if stray := "--budget" if budget else next((w for w in words if w.startswith("--")), None):
            raise UsageError(f"{stray} is not an option when comparing stored runs. See --help.")
        if fleet:
            return _judge_fleet(chosen_runs(store, words, warn), question, files, json)
        if len(words) != 2:
            raise UsageError("Give two runs, or --a and --b, or --fleet. See --help.")
        old, new = (chosen_runs(store, [name], warn) for name in words)
        found = compare_stored(old, new, question)
    _show(found, files, json)
    # Single runs can fail no test, so without a tolerance only a large slowdown is no success.
    is_test = tolerance or found.interval == "between_runs" or found.may_be_much_worse
    return VERDICT_STATUS[found.verdict] if is_test else 0


def split_program(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The words before --, and those after it. The parser drops the separator."""
    program = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    return words[: len(words) - len(program)], program


def print_progress(text: str) -> None:
    from trainmark.report.text import console, printable

    console(errors=True).print(printable(text))


def _run_both(
    words: Sequence[str], sides: dict[str, str], question: "Question", budget: float, store: Store
) -> "Comparison":
    from trainmark.compare import pairs
    from trainmark.runner.checkout import pinned

    a, b = (pinned(side_spec(*split_program(words), text, flag)) for flag, text in sides.items())
    if a.commit and a == b:
        warn(f"A and B are the same commit, {a.commit:.10}. Uncommitted changes are not measured.")
    return pairs.compare_setups(a, b, question, budget, store, print_progress)


def _show(found: "Comparison", files: VerdictFiles, json: bool) -> None:
    from trainmark.report.comparisons import comparison_outcome, print_comparison
    from trainmark.report.text import console

    if json:
        print_json(found.to_dict())
    else:
        print_comparison(console(), found)
    files.write(comparison_outcome(found))


def _judge_fleet(
    results: list[Result], question: "Question", files: VerdictFiles, json: bool
) -> int:
    from trainmark.compare.fleet import compare_fleet, fleet_verdict
    from trainmark.report.comparisons import fleet_outcome, print_fleet
    from trainmark.report.text import console

    members = compare_fleet(results, question)
    verdict = fleet_verdict(members)
    if json:
        outliers = [vars(each) for each in members if each.stands_out]
        print_json({"verdict": verdict, "outliers": outliers, "members": list(map(vars, members))})
    else:
        print_fleet(console(), members)
    files.write(fleet_outcome(members, question.metric))
    return VERDICT_STATUS[verdict]


def side_spec(common: Sequence[str], program: Sequence[str], own: str, flag: str) -> Spec:
    """A side's words after -- are added to the common program's."""
    try:
        words = shlex.split(own)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
    cut = words.index("--") if "--" in words else len(words)
    words, program = words[:cut], [*program, *words[cut + 1 :]]
    benchmark = "watch" if program else "train"
    if common and common[0] in LISTED_BENCHMARKS:
        if program:
            raise UsageError(f"Give either the benchmark {common[0]} or a command, not both.")
        benchmark, *common = common
    shared, options = _parse(benchmark, common), _parse(benchmark, words)
    options |= {key: [*shared[key], *options.get(key, [])] for key in _MERGED if key in shared}
    return make_spec(benchmark, shared | options | ({"command": program} if program else {}))


def _parse(benchmark: str, words: Sequence[str]) -> dict[str, Any]:
    def flags(**options: Any) -> None: ...

    add_flags(flags, spec_type(benchmark).offered_options())
    app = App(default_parameter=DEFAULT_PARAMETER, help_flags=[], version_flags=[])
    app.default(flags)
    _, bound, _ = app.parse_args(list(words), exit_on_error=False, print_error=False)
    return dict(bound.arguments)


def verify_frameworks(
    *,
    frameworks: Annotated[
        str | None,
        Parameter(
            help="Comma-separated. The first is the reference. Default: torch, jax and, if it "
            "has the model's layers, tensorflow."
        ),
    ] = None,
    steps: Annotated[
        int, Parameter(help="Steps to compare. Each starts from the reference's weights.")
    ] = 3,
    batch_size: Annotated[int, Parameter(help="Samples in a batch.")] = 4,
    json: Json = False,
    **options: Any,
) -> int:
    """Check that several frameworks train the same network."""
    from trainmark.compare.verify import verify
    from trainmark.report.progress import show_progress

    names = None if frameworks is None else [n.strip().lower() for n in frameworks.split(",")]
    with show_progress() as listener:
        found = verify(names, options | {"steps": steps, "batch_size": batch_size}, listener)
    if json:
        print_json(dataclasses.asdict(found))
    else:
        _print_verification(found)
    return 0 if found.agrees else DIFFERS


def _print_verification(found: "Verification") -> None:
    from trainmark.report.text import console, number, table

    out, reference = console(), found.frameworks[0].framework
    out.print(f"{found.model} in fp32: the largest relative errors against {reference}\n")
    rows: list[list[object]] = [
        [
            f"{each.framework} {each.version}",
            number(each.losses[-1], 7),
            *(f"{each.worst[name]:.1e}" if name in each.worst else None for name in found.bounds),
        ]
        for each in found.frameworks
    ]
    rows.append(["(bound)", "", *(f"{bound:.1e}" for bound in found.bounds.values())])
    out.print(table(["Framework", "Last loss", *(name.title() for name in found.bounds)], rows))
    out.print()
    for each in found.frameworks:
        if first := each.first_difference:
            out.print(
                f"{each.framework} differs first at {first.layer}: its {first.quantity} in step "
                f"{first.step} is off by {first.error:.1e}, over the bound of {first.bound:.0e}."
            )
    if found.agrees:
        out.print("They train the same network.")


add_flags(
    verify_frameworks, [each for each in options_of(TrainSpec) if each.name in _VERIFY_OPTIONS]
)
