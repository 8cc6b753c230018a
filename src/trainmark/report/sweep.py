"""The points of a sweep, as a table."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.rates import margin_text, rate_text
from trainmark.report.text import duration, number, printable, table
from trainmark.report.titles import where, work


def print_sweep(out: Console, results: Sequence[Result], store: Path) -> None:
    out.print(printable(work(results[0], whole_sweep=True)), style="bold")
    out.print(printable(where(results[0])) + "\n", soft_wrap=True)
    rows: list[list[object]] = []
    for result in results:
        ok, gpu = result.status == "ok", result.machine.get("gpu")
        device = f"{result.spec['device_index']}" + (f" {gpu['uuid']}" if gpu else "")
        point = f"{result.spec['size'][0]:,}" if result.benchmark == "allreduce" else device
        figures = [
            duration(result.value("step_time_mean")),
            rate_text(result) + margin_text(result),
        ]
        bus = [number(result.value("bus_bandwidth")) + " GB/s"] * (result.benchmark == "allreduce")
        rows.append([point, result.status, *(figures + bus if ok else [])])
    reduces = results[0].benchmark == "allreduce"
    headers = ["Bytes" if reduces else "Device", "Status", "Step", "Throughput"] + ["Bus"] * reduces
    out.print(table(headers, rows, right=("Bytes", "Step", "Throughput", "Bus")))
    out.print(printable(f"\nStored in {store}"), style="dim")
