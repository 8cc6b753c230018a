"""Runs as Markdown that fits in a comment on a pull request."""

from collections.abc import Iterator, Sequence

from trainmark.report.entries import Entry
from trainmark.report.figures import counted
from trainmark.report.rates import figure_heading, figure_text
from trainmark.report.text import UNKNOWN, markdown_text

MOST_CHARACTERS = 60_000  # GitHub takes 65,536
_LONGEST_TEXT = 300
_HEADING = "| Status | Run | Where | {} | Remarks |\n|---|---|---|--:|---|"


def markdown(entries: Sequence[Entry], problems: Sequence[str]) -> str:
    """What needs attention comes first, so only the least urgent runs are ever left out."""
    lines = [f"### trainmark: {_totals(entries)}", ""]
    if problems:
        lines += [f"Not everything could be read ({len(problems)}): {_text(problems[0])}", ""]
    lines.append(_HEADING.format(figure_heading(entry.result for entry in entries)))
    room = MOST_CHARACTERS - sum(map(len, lines))
    ordered = sorted(entries, key=lambda entry: (-entry.urgency, entry.result.id), reverse=True)
    for listed, entry in enumerate(ordered):
        row = _row(entry)
        if (room := room - len(row) - 1) < 0:
            lines += ["", f"And {len(ordered) - listed:,} more, which do not fit."]
            break
        lines.append(row)
    return "\n".join([*lines, "", "± is the 95% interval.", ""])


def _totals(entries: Sequence[Entry]) -> str:
    counts = {
        "not ok": sum(entry.result.status != "ok" for entry in entries),
        "did not pass their gates": sum(entry.verdict not in (None, "pass") for entry in entries),
        "in doubt": sum(bool(entry.doubts) for entry in entries),
    }
    parts = [f"{count:,} {name}" for name, count in counts.items() if count] or ["all ok"]
    return ", ".join([counted(len(entries), "run"), *parts])


def _row(entry: Entry) -> str:
    result = entry.result
    status = "ok" if result.status == "ok" else f"**{result.status.replace('_', ' ')}**"
    if entry.verdict:
        status += ", gate: pass" if entry.verdict == "pass" else f", **gate: {entry.verdict}**"
    labels = " ".join(f"{key}={value}" for key, value in result.labels.items())
    figure = figure_text(result) if result.status == "ok" else None
    cells = [
        status,
        "<br>".join(map(_text, filter(None, [entry.work, labels, result.id]))),
        _text(entry.where),
        _text(figure) if figure else UNKNOWN,
        "<br>".join(map(_text, _remarks(entry))),
    ]
    return f"| {' | '.join(cells)} |"


def _remarks(entry: Entry) -> Iterator[str]:
    yield from filter(None, [entry.result.error])
    yield from (f"{gate.gate}: {gate.reason}" for gate in entry.gates if gate.verdict != "pass")
    yield from entry.doubts
    yield from filter(None, [entry.rate and entry.result.diagnosis.get("advice")])


def _text(text: str) -> str:
    return markdown_text(text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…")
