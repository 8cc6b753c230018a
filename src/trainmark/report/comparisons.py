"""Two setups side by side, and a fleet's members."""

from collections.abc import Sequence

from rich.console import Console

from trainmark.compare.comparison import POWER, Comparison, Side
from trainmark.compare.fleet import FEWEST_MEMBERS, Member
from trainmark.report.text import number, printable, table


def print_comparison(out: Console, found: Comparison) -> None:
    rows: list[list[object]] = []
    if (ratio := found.ratio).value:
        span = f"{number(ratio.low, 4)} to {number(ratio.high, 4)}"
        basis = "between processes" if found.interval == "between_runs" else "within each run only"
        speed = f"{number(ratio.value, 4)} × A's speed" + f" ({span}, {basis})" * bool(ratio.low)
        rows += [["A", _side(found, found.a)], ["B", _side(found, found.b)], ["B has", speed]]
    rows.append(["Verdict", f"{found.verdict}. {found.reason}"])
    if (least := found.smallest_detectable) is not None:
        rows.append(["Could see", f"a loss of {least:.1%} or more, {POWER:.0%} of the time"])
    out.print(table(["", ""], rows))
    if found.differences:
        out.print()
        out.print(table(["Differs in", "", "A", "B"], [list(each) for each in found.differences]))
    elif ratio.value:
        out.print("\nNothing differs in settings, code, software or machine.")


def _side(found: Comparison, side: Side) -> str:
    runs = side.runs[0] + f" and {len(side.runs) - 1} more" * (len(side.runs) > 1)
    processes = f"{side.processes} process{'es' * (side.processes > 1)}"
    return f"{found.metric} {number(side.value, 4)} {found.unit}, from {processes} ({runs})"


def _name(member: Member) -> str:
    return " ".join(filter(None, (member.host, member.gpu)))


def print_fleet(out: Console, members: Sequence[Member]) -> None:
    headers = ["Group", "Host", "GPU", "Measured", "From the median", "Standing"]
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
        out.print(printable(f"Standing out: {', '.join(names)}."))
    elif typical := sum(each.standing == "typical" for each in members):
        out.print(f"None of {typical} stands out from its like.")
    if few := sum(each.standing == "too few" for each in members):
        out.print(
            f"{few} could not be judged: that takes {FEWEST_MEMBERS} with the same work, settings "
            "and hardware. See --may-differ."
        )
