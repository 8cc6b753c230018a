"""What `tune` tried, and what it found."""

from pathlib import Path

from rich.console import Console

from trainmark.report.summary import headline
from trainmark.report.text import duration, number, printable, table
from trainmark.report.titles import where, work
from trainmark.workflows.tune import Tuned
from trainmark.workflows.tune_trials import Trial, title_of

_OUTCOMES = {"ok": "", "dropped": "dropped early", "timeout": "out of time"}


def print_tuned(out: Console, found: Tuned, folder: Path) -> None:
    def line(text: str, style: str = "") -> None:
        out.print(printable(text), style=style, soft_wrap=True)

    unit = found.result.metrics["throughput"].unit
    rows: list[list[object]] = [
        [title_of(each.changes), number(each.rate), duration(each.seconds), _outcome(each)]
        for each in found.trials
    ]
    out.print(table(["Trial", unit, "Took", ""], rows, right=(unit, "Took")))
    result = found.result
    line(f"\nMeasured afresh: {work(result)}", "bold")
    line(where(result))
    line(f"\n  {headline(result)}" if result.status == "ok" else f"\n  {result.error}", "bold")
    for doubt in result.diagnosis["doubts"]:
        line(f"  {doubt['text']}", "yellow")
    line(f"\nStored in {folder}\n", "dim")
    if ratio := found.speedup:
        bounds = (
            f" (95% interval: {ratio['low']:.2f} to {ratio['high']:.2f})" if ratio["low"] else ""
        )
        line(f"{ratio['value']:.2f} times the starting point's speed{bounds}.", "bold")
    for note in found.notes:
        line(note)
    line(f"\n  {found.command}", "bold green")


def _outcome(trial: Trial) -> str:
    if trial.status in _OUTCOMES:
        return _OUTCOMES[trial.status]
    cause = (trial.error or "").strip().partition("\n")[0][:100]
    return f"{trial.status.replace('_', ' ')}: {cause}"
