"""A suite: what it would run, how far it has got, and what came of it."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from rich.console import Console

from trainmark.core.command_line import command_for
from trainmark.core.result import Result
from trainmark.launch.link import Listener
from trainmark.report.progress import showing_progress
from trainmark.report.rates import margin_text, rate_text
from trainmark.report.text import console, duration, printable, table
from trainmark.workflows.suites.reading import Entry, Suite
from trainmark.workflows.suites.running import Outcome


class SuiteProgress:
    """On standard error."""

    def __init__(self, suite: Suite, quiet: bool = False) -> None:
        self._out, self._total, self._quiet = console(errors=True), len(suite.entries), quiet
        self._started = time.monotonic()
        self._announced: int | None = None

    @contextlib.contextmanager
    def running(self, number: int, entry: Entry) -> Iterator[Listener]:
        self._announce(number, entry)
        with showing_progress(entry.spec.repeats, self._quiet) as show:
            yield show

    def ended(self, number: int, outcome: Outcome) -> None:
        self._announce(number, outcome.entry)
        lines = [f"skipped. {outcome.skipped}"] if outcome.skipped else []
        lines += [
            f"{result.status}: {result.error or _figure(result)}"
            + " (from before)" * outcome.resumed
            for result in outcome.results
        ]
        for line in filter(None, [*lines, outcome.error]):
            self._say(f"  {line}")

    def warn(self, text: str) -> None:
        self._say(f"trainmark: {text}")

    def _announce(self, number: int, entry: Entry) -> None:
        if number != self._announced:
            elapsed = time.monotonic() - self._started
            after = f", after {duration(elapsed)}" if elapsed >= 1 else ""
            self._say(f"[{number} of {self._total}{after}] {entry.title}", "bold")
        self._announced = number

    def _say(self, text: str, style: str = "") -> None:
        if not self._quiet:
            self._out.print(printable(text), style=style, soft_wrap=True)


def _figure(result: Result) -> str:
    return rate_text(result) + margin_text(result) if result.value("throughput") else "no rate"


def expansion(suite: Suite) -> list[dict[str, object]]:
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


def expansion_text(suite: Suite) -> str:
    lines = []
    for number, row in enumerate(expansion(suite), 1):
        only = f"; only {row['only']}" if row["only"] else ""
        skip = f"; skipped without --data {row['needs_data']}=DIR" if row["needs_data"] else ""
        lines += [f"# {number}. {row['title']}{only}{skip}".replace("\n", " "), row["command"]]
    return printable("\n".join(map(str, lines)))


def print_outcomes(out: Console, outcomes: Sequence[Outcome]) -> None:
    rows: list[list[object]] = [
        [
            outcome.entry.title,
            _point(result, outcome.results),
            result.status,
            _figure(result) if result.status == "ok" else None,
            result.id,
        ]
        for outcome in outcomes
        for result in outcome.results
    ]
    headers = ["Run", "Point", "Status", "Throughput", "Id"]
    shown = [index for index in range(len(headers)) if any(row[index] != "" for row in rows)]
    if rows:
        cells = [[row[index] for index in shown] for row in rows]
        out.print(table([headers[index] for index in shown], cells, right=("Throughput",)))
    problems = [
        (outcome.entry.title, text)
        for outcome in outcomes
        for text in filter(None, [*(result.error for result in outcome.results), outcome.error])
    ]
    skips = [(outcome.entry.title, outcome.skipped) for outcome in outcomes if outcome.skipped]
    for heading, pairs in (("Not ok", problems), ("Skipped", skips)):
        if pairs:
            out.print(f"\n{heading}", style="bold")
        for title, text in pairs:
            out.print(printable(f"  {title}: {text}"), soft_wrap=True)
