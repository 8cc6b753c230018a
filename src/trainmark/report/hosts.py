"""The Results of --each, as a table."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.rates import margin_text, rate_text
from trainmark.report.text import number, printable, table
from trainmark.report.titles import where, work


def print_hosts(out: Console, results: Sequence[Result], store: Path) -> None:
    """Hosts may differ in their devices and automatic choices, so each row says what ran."""
    done = [result for result in results if result.status == "ok"]
    titles = {work(result) for result in done}
    columns: dict[str, Callable[[Result], object]] = {
        "Host": lambda result: result.spec["host"][0],
        "Status": lambda result: result.status,
        "Throughput": lambda result: rate_text(result) + margin_text(result),
        "Cost a million": lambda result: number(result.value("cost_per_million_samples")),
        "On": where,
        "Work": work,
    }
    if not any("cost_per_million_samples" in result.metrics for result in done):
        del columns["Cost a million"]
    if len(titles) < 2:
        del columns["Work"]
        out.print(printable(work((done or results)[0])) + "\n", style="bold")
    cells = list(columns.values())
    rows = [[cell(r) for cell in (cells if r.status == "ok" else cells[:2])] for r in results]
    out.print(table(list(columns), rows, right=("Throughput", "Cost a million")))
    out.print(printable(f"\nStored in {store}"), style="dim")
