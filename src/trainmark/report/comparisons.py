"""Two setups side by side, and a fleet's members."""

from collections.abc import Sequence

from rich.console import Console

from trainmark.compare.comparison import POWER, Comparison, Side
from trainmark.compare.fleet import MIN_MEMBERS, Member, fleet_verdict
from trainmark.gates.model import Judgement, Outcome
from trainmark.report.text import number, plural, printable, table
from trainmark.results.comparable import listed


def print_comparison(out: Console, found: Comparison) -> None:
    rows: list[list[object]] = []
    if (ratio := found.ratio).value:
        speed = f"{number(ratio.value, 4)} times A's speed"
        if ratio.low:
            basis = (
                "between processes" if found.interval == "between_runs" else "within each run only"
            )
            speed += f" (interval {basis}: {number(ratio.low, 4)} to {number(ratio.high, 4)})"
        rows += [["A", _side(found, found.a)], ["B", _side(found, found.b)], ["B runs at", speed]]
    rows.append(["Verdict", f"{found.verdict}. {found.reason}"])
    if (least := found.smallest_detectable) is not None:
        if found.verdict == "inconclusive":
            text = f"Too noisy to detect a slowdown under {least:.1%}."
        else:
            text = f"A slowdown of {least:.1%} or more would be detected {POWER:.0%} of the time."
        rows.append(["Sensitivity", text])
    if found.pairs_by_turns:
        rows.append(["Method", f"{plural(found.pairs_by_turns, 'pair')} took turns."])
    if cause := found.whole_processes_because:
        rows.append(["Method", f"Whole processes, one after the other, since {cause}."])
    out.print(table(["", ""], rows))
    if found.differences:
        out.print()
        out.print(table(["Differs in", "", "A", "B"], [list(each) for each in found.differences]))
    elif ratio.value:
        out.print("\nNothing differs in settings, code, software or machine.")


def comparison_outcome(found: Comparison) -> Outcome:
    """As a gate's verdict, for --junit and --markdown."""
    changes = f" Changed: {listed(found.differences)}." if found.differences else ""
    judgement = Judgement(
        gate=f"B against A in {found.metric}",
        metric=found.metric,
        verdict=found.verdict,
        reason=found.reason + changes,
        unit="times A's speed",
        limit=found.limit,
        better="higher",
        **vars(found.ratio),
    )
    return Outcome([judgement], [])


def fleet_outcome(members: Sequence[Member], metric: str) -> Outcome:
    notable = [f"{_name(m)}: {m.error or m.standing}" for m in members if m.standing != "typical"]
    reason = f"{listed(notable, 20) or 'No outliers'}."
    verdict = fleet_verdict(members)
    return Outcome([Judgement(gate="Fleet", metric=metric, verdict=verdict, reason=reason)], [])


def _side(found: Comparison, side: Side) -> str:
    first, *others = side.runs
    runs = f"{first} and {len(others)} more" if others else first
    processes = plural(side.processes, "process")
    return f"{found.metric} {number(side.value, 4)} {found.unit}, from {processes} ({runs})"


def _name(member: Member) -> str:
    return " ".join(filter(None, (member.host, member.gpu)))


def print_fleet(out: Console, members: Sequence[Member]) -> None:
    headers = ["Group", "Host", "GPU", "Measured", "From the median", "Verdict"]
    rows: list[list[object]] = [
        [
            each.group,
            each.host,
            each.gpu,
            each.value and f"{number(each.value, 4)} {each.unit}",
            None if each.change is None else f"{each.change:+.1%}",
            f"error: {each.error}" if each.error else each.standing,
        ]
        for each in members
    ]
    out.print(table(headers, rows, right=("Measured", "From the median")))
    out.print()
    if names := dict.fromkeys(_name(each) for each in members if each.stands_out):
        out.print(printable(f"Outliers: {', '.join(names)}."))
    elif typical := sum(each.standing == "typical" for each in members):
        out.print(f"No outliers among the {typical} that were compared.")
    if few := sum(each.standing == "too few" for each in members):
        out.print(
            f"{few} could not be compared: a group needs at least {MIN_MEMBERS} with the same "
            "workload, settings and hardware. See --may-differ."
        )
