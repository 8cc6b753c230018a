"""What `tune` tried, and what it found."""

import functools
from pathlib import Path

from rich.console import Console

from trainmark.report.summary import headline, print_stored
from trainmark.report.text import duration, number, print_line, printable, table
from trainmark.report.titles import where, work
from trainmark.tune import Tuned
from trainmark.tune.trials import Trial, title_of

_OUTCOMES = {"ok": "", "dropped": "dropped early", "timeout": "out of time"}


def print_tuned(out: Console, found: Tuned, folder: Path) -> None:
    line = functools.partial(print_line, out)
    unit = found.result.metrics["throughput"].unit
    rows: list[list[object]] = [
        [title_of(each.changes), number(each.rate), duration(each.seconds), _outcome(each)]
        for each in found.trials
    ]
    out.print(table(["Trial", unit, "Took", ""], rows, right=(unit, "Took")))
    result = found.result
    line(f"\nFinal measurement: {work(result)}", "bold")
    line(where(result))
    out.print()
    line(headline(result) if result.status == "ok" else str(result.error), "bold", "  ")
    for doubt in result.diagnosis.doubts:
        line(doubt.text, "yellow", "  - ")
    print_stored(out, folder)
    out.print()
    if ratio := found.speedup:
        bounds = (
            f" (95% interval: {ratio['low']:.2f} to {ratio['high']:.2f})" if ratio["low"] else ""
        )
        line(f"{ratio['value']:.2f} times the starting point's speed{bounds}.", "bold")
    for note in found.notes:
        line(note)
    out.print(printable(f"\n  {found.command}"), style="bold green", soft_wrap=True)  # to be copied


def _outcome(trial: Trial) -> str:
    if trial.status in _OUTCOMES:
        return _OUTCOMES[trial.status]
    cause = (trial.error or "").strip().partition("\n")[0][:100]
    return f"{trial.status.replace('_', ' ')}: {cause}"
