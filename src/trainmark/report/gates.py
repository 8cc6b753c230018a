"""The gates' verdicts: as a table, as Markdown and as JUnit XML."""

import textwrap
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console

from trainmark.core.errors import UsageError
from trainmark.gates.model import Judgement, Outcome
from trainmark.report.text import UNKNOWN, markdown_text, number, print_line, printable

_HEADERS = ["Verdict", "Gate", "Run", "Measured", "Limit", "Why"]
_BISECT = "To find the slow commit:"


def _measured(each: Judgement) -> str | None:
    if each.value is None:
        return None
    interval = "" if each.low is None else f" ({_bound(each.low)} to {_bound(each.high)})"
    return f"{number(each.value, 4)} {each.unit}".rstrip() + interval


def _bound(value: float | None) -> str:
    """Two processes can leave an interval of hundreds of digits."""
    return f"{value:.1e}" if value and abs(value) >= 1e15 else number(value, 4)


def _limit(each: Judgement) -> str | None:
    sign = "≥" if each.better == "higher" else "≤"
    return None if each.limit is None else f"{sign} {number(each.limit, 4)}"


def _run(each: Judgement) -> str | None:
    return f"{each.runs[0]} ({each.subject})" if each.runs else None


def _rows(outcome: Outcome) -> list[list[object]]:
    """What needs attention comes first."""
    return [
        [each.verdict, each.gate, _run(each), _measured(each), _limit(each), _reason(each)]
        for each in sorted(outcome.judgements, key=lambda each: each.verdict == "pass")
    ]


def _reason(each: Judgement) -> str:
    has_range = each.verdict == "fail" and each.commit_range
    return f"{each.reason} Commits: {each.commit_range}." if has_range else each.reason


def _bisect_commands(*judgements: Judgement) -> list[str]:
    """Apart from the reasons, since wrapping or escaping would spoil them for pasting."""
    commands = (each.bisect_command for each in judgements if each.verdict == "fail")
    return list(map(printable, dict.fromkeys(filter(None, commands))))


def summary(outcome: Outcome) -> str:
    counts = Counter(each.verdict for each in outcome.judgements)
    parts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    unchecked = f" No gate matches {len(outcome.unchecked)} run(s)." if outcome.unchecked else ""
    return f"Gates: {outcome.verdict} ({parts or 'nothing was checked'}).{unchecked}"


def judgement_text(each: Judgement) -> str:
    figures = ", limit ".join(filter(None, (_measured(each), _limit(each))))
    text = " ".join([_reason(each), *(f"{_BISECT} {line}" for line in _bisect_commands(each))])
    return printable(f"{figures}. {text}" if figures else text)


def print_outcome(out: Console, outcome: Outcome) -> None:
    """A block for each verdict, since the table is some 250 columns wide."""
    for verdict, gate, *cells in _rows(outcome):
        print_line(out, str(gate), "bold", f"{verdict:<14}")
        for header, cell in zip(_HEADERS[2:], cells, strict=True):
            if cell:
                print_line(out, str(cell), lead=f"  {header:<12}")
        out.print()
    for command in _bisect_commands(*outcome.judgements):
        out.print(f"{_BISECT}\n{command}\n", soft_wrap=True)
    out.print(summary(outcome))


def as_markdown(outcome: Outcome) -> str:
    def cell(value: object) -> str:
        return markdown_text(UNKNOWN if value is None else value)

    rows = [_HEADERS, ["---"] * len(_HEADERS), *(map(cell, row) for row in _rows(outcome))]
    text = f"**{summary(outcome)}**\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    commands = _bisect_commands(*outcome.judgements)
    return text + "".join(f"\n{_BISECT}\n\n{textwrap.indent(each, '    ')}\n" for each in commands)


def as_junit(outcome: Outcome) -> str:
    """An inconclusive gate is an error here, since CI systems show a skipped test as fine."""
    tags = {"fail": "failure", "error": "error", "inconclusive": "error"}
    counts = Counter(tags.get(each.verdict) for each in outcome.judgements)
    totals = {"tests": counts.total(), "failures": counts["failure"], "errors": counts["error"]}
    attributes = {"name": "trainmark"} | {key: str(count) for key, count in totals.items()}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    occurrences: Counter[str] = Counter()
    for each in outcome.judgements:
        # Without the run's id, so that CI can follow a case from day to day.
        name = printable(f"{each.gate}: {each.subject}" if each.subject else each.gate)
        occurrences[name] += 1
        if occurrences[name] > 1:
            name += f" #{occurrences[name]}"
        case = ElementTree.SubElement(suite, "testcase", classname="trainmark.gates", name=name)
        if each.verdict in tags:
            ElementTree.SubElement(
                case, tags[each.verdict], type=each.verdict, message=judgement_text(each)
            )
        ElementTree.SubElement(case, "system-out").text = printable(
            " ".join([*each.runs, judgement_text(each)])
        )
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode").replace("\ufffe", "").replace("\uffff", "")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def write_outcome(outcome: Outcome, junit: str | None, markdown: str | None) -> None:
    for name, form in ((junit, as_junit), (markdown, as_markdown)):
        if name is None:
            continue
        file, text = Path(name).expanduser(), form(outcome)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")  # in place, since CI may have opened it
        except OSError as error:
            raise UsageError(f"Cannot write {name}: {error.strerror}.") from None
