"""Runs as a report lists them, with their verdicts; and as Markdown for a pull request."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.result import Metric, Result
from trainmark.report.figures import doubts_of, figure_heading, figure_text, valid_rate
from trainmark.report.text import UNKNOWN, markdown_text, plural
from trainmark.report.titles import where, work
from trainmark.store import StoredVerdict, read_verdicts
from trainmark.store.selection import StoredRun

_URGENT_FIRST = ("not ok", "error", "fail", "inconclusive", "doubted", "pass", "ok")
_VERDICTS = ("pass", "fail", "inconclusive", "error")

MOST_CHARACTERS = 60_000  # GitHub takes 65,536
_LONGEST_TEXT = 300
_HEADING = "| Status | Run | Where | {} | Remarks |\n|---|---|---|--:|---|"


@dataclass(frozen=True)
class ReportEntry:
    result: Result
    folder: Path | None
    work: str
    where: str
    rate: Metric | None  # None unless the run is ok
    gates: list[StoredVerdict]
    doubts: list[str]

    @property
    def verdict(self) -> str | None:
        """The worst of its gates'."""
        return min((gate.verdict for gate in self.gates), key=_URGENT_FIRST.index, default=None)

    @property
    def urgency(self) -> int:
        """Lowest for what most needs attention."""
        status = "ok" if self.result.status == "ok" else "not ok"
        states = [status, self.verdict, "doubted" if self.doubts else None]
        return min(map(_URGENT_FIRST.index, filter(None, states)))


def entries_of(runs: Iterable[StoredRun], warn: Callable[[str], None]) -> list[ReportEntry]:
    return [
        ReportEntry(
            result=result,
            folder=folder,
            work=work(result),
            where=where(result),
            rate=valid_rate(result),
            gates=_verdicts(folder, warn) if folder else [],
            doubts=doubts_of(result),
        )
        for result, folder in runs
    ]


def _verdicts(folder: Path, warn: Callable[[str], None]) -> list[StoredVerdict]:
    try:
        found = read_verdicts(folder)
        if unknown := {each.verdict for each in found}.difference(_VERDICTS):
            raise UsageError(f"{unknown.pop()!r} is not a verdict.")
    except UsageError as error:
        warn(f"The gate verdicts of {folder.name} are damaged: {error}")
        return [StoredVerdict(gate="verdicts", verdict="error", reason="They cannot be read.")]
    return found


def markdown(entries: Sequence[ReportEntry], problems: Sequence[str]) -> str:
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
    return "\n".join([*lines, "", "± and ranges are 95% intervals.", ""])


def _totals(entries: Sequence[ReportEntry]) -> str:
    counts = {
        "not ok": sum(entry.result.status != "ok" for entry in entries),
        "did not pass their gates": sum(entry.verdict not in (None, "pass") for entry in entries),
        "in doubt": sum(bool(entry.doubts) for entry in entries),
    }
    parts = [f"{count:,} {name}" for name, count in counts.items() if count] or ["all ok"]
    return ", ".join([plural(len(entries), "run"), *parts])


def _row(entry: ReportEntry) -> str:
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


def _remarks(entry: ReportEntry) -> Iterator[str]:
    yield from filter(None, [entry.result.error])
    yield from (f"{gate.gate}: {gate.reason}" for gate in entry.gates if gate.verdict != "pass")
    yield from entry.doubts
    yield from filter(None, [entry.rate and entry.result.diagnosis.advice])


def _text(text: str) -> str:
    return markdown_text(text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…")
