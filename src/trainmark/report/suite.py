"""A suite: what it would run, how far it has got, and what came of it."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from rich.console import Console

from trainmark.core.events import Listener
from trainmark.core.result import Result
from trainmark.report.figures import figure_heading, figure_text
from trainmark.report.progress import show_progress
from trainmark.report.text import console, duration, printable, table
from trainmark.spec.command_line import command_for
from trainmark.suites.entries import Suite, brief
from trainmark.suites.run import EntryOutcome

POINT_OPTIONS = ("host", "size", "device_index")


class SuiteProgress:
    """On standard error."""

    def __init__(self, suite: Suite) -> None:
        self._out, self._total = console(errors=True), len(suite.entries)
        self._started = time.monotonic()
        self._announced: EntryOutcome | None = None

    @contextlib.contextmanager
    def running(self, row: EntryOutcome, repeats: int) -> Iterator[Listener]:
        self._announce(row)
        if row.results:
            self._print(f"  A gate is inconclusive, so this is rerun with {repeats} more repeats.")
        with show_progress(repeats) as listener:
            yield listener

    def ended(self, row: EntryOutcome, results: list[Result]) -> None:
        self._announce(row)
        lines = [f"skipped. {reason}" for reason in row.skipped]
        origin = " (from the earlier command)" if row.resumed else ""
        for result in results:
            label = " ".join([*_point(result, row.results), result.status])
            lines.append(f"{label}: {result.error or _figure(result)}{origin}")
        for line in filter(None, [*lines, row.error]):
            self._print(f"  {line}")

    def warn(self, text: str) -> None:
        self._print(f"trainmark: {text}")

    def _announce(self, row: EntryOutcome) -> None:
        if row is not self._announced:
            elapsed = time.monotonic() - self._started
            after = f", after {duration(elapsed)}" if elapsed >= 1 else ""
            self._print(f"[{row.number} of {self._total}{after}] {row.entry.title}", "bold")
        self._announced = row

    def _print(self, text: str, style: str = "") -> None:
        self._out.print(printable(text), style=style, soft_wrap=True)


def _figure(result: Result) -> str:
    return figure_text(result) or "no figure"


def dry_run_rows(suite: Suite) -> list[dict[str, object]]:
    return [
        {
            "title": entry.title,
            "benchmark": entry.spec.benchmark,
            "options": (options := entry.spec.to_record()),
            "command": command_for(entry.spec.benchmark, options),
            "only": str(entry.only) or None,
            "needs_data": entry.lacks_data,
        }
        for entry in suite.entries
    ]


def dry_run_text(suite: Suite) -> str:
    lines = []
    for number, row in enumerate(dry_run_rows(suite), 1):
        only = f"; only {row['only']}" if row["only"] else ""
        skip = f"; skipped without --data {row['needs_data']}=DIR" if row["needs_data"] else ""
        lines += [f"# {number}. {row['title']}{only}{skip}".replace("\n", " "), row["command"]]
    return printable("\n".join(map(str, lines)))


def print_rows(out: Console, rows: Sequence[EntryOutcome]) -> None:
    cells: list[list[object]] = [
        [
            " ".join([row.entry.title, *_point(result, row.results)]),
            result.status,
            _figure(result) if result.status == "ok" else None,
            result.id,
        ]
        for row in rows
        for result in row.results
    ]
    if cells:
        heading = figure_heading(result for row in rows for result in row.results)
        out.print(table(["Run", "Status", heading, "Id"], cells, right=(heading,)))
    problems = [
        (row, text) for row in rows for text in (*(r.error for r in row.results), row.error)
    ]
    skips = [(row, text) for row in rows for text in row.skipped]
    for heading, pairs in (("Not ok", problems), ("Skipped", skips)):
        if lines := [f"  {row.entry.title}: {text}" for row, text in pairs if text]:
            out.print(f"\n{heading}", style="bold")
            out.print(printable("\n".join(lines)), soft_wrap=True)


def _point(result: Result, sweep: Sequence[Result]) -> list[str]:
    """The options in which it differs from the others of its sweep."""
    return [
        f"{key}={brief(value)}"
        for key in POINT_OPTIONS
        if any(other.requested.get(key) != result.requested.get(key) for other in sweep)
        and (value := result.requested.get(key)) is not None
    ]
