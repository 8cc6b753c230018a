"""The points of a sweep, as a table."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.hardware import FIGURES
from trainmark.report.rates import margin_text, rate_text
from trainmark.report.text import duration, number, printable, table
from trainmark.report.titles import where, work

_BESIDE = {"bus_bandwidth": "Bus"} | FIGURES


def print_sweep(out: Console, results: Sequence[Result], store: Path) -> None:
    points = _points(results)
    first = next((result for result in results if result.status == "ok"), results[0])
    is_by_size = bool(points.keys() & {"Bytes", "Size"})
    out.print(printable(work(first, whole_sweep=is_by_size)), style="bold")
    places = [where(result) for result in results]
    if len(set(filter(None, places))) > 1:
        points["On"] = places
    else:
        out.print(printable(where(first)), soft_wrap=True)
    out.print()
    beside = [name for name in _BESIDE if any(result.value(name) for result in results)]
    rows: list[list[object]] = []
    for result, *point in zip(results, *points.values(), strict=True):
        figures = [
            duration(result.value("step_time_mean")),
            rate_text(result) + margin_text(result),
            *(_with_unit(result, name) for name in beside),
        ] if result.status == "ok" else []  # fmt: skip
        rows.append([*point, result.status, *figures])
    measures = ["Step", "Throughput", *(_BESIDE[name] for name in beside)]
    out.print(table([*points, "Status", *measures], rows, right=("Bytes", "Size", *measures)))
    out.print(printable(f"\nStored in {store}"), style="dim")


def _points(results: Sequence[Result]) -> dict[str, list[str]]:
    """By heading, whatever tells the points apart; for a lone point, whatever names it."""
    in_bytes = results[0].benchmark in ("allreduce", "bandwidth")
    readers: dict[str, Callable[[Result], str]] = {
        "Host": lambda result: ", ".join(result.spec.get("host") or []),
        "Device": _device,
        "Bytes" if in_bytes else "Size": _size,
    }
    columns = {heading: list(map(read, results)) for heading, read in readers.items()}
    differing = {heading: cells for heading, cells in columns.items() if len(set(cells)) > 1}
    return differing or {heading: cells for heading, cells in columns.items() if any(cells)}


def _device(result: Result) -> str:
    index, gpu = result.spec.get("device_index"), result.machine.get("gpu")
    return "" if index is None else f"{index} {gpu['uuid']}" if gpu else f"{index}"


def _size(result: Result) -> str:
    return "×".join(f"{each:,}" for each in result.spec.get("size") or [])


def _with_unit(result: Result, name: str) -> str | None:
    metric = result.metrics.get(name)
    return f"{number(metric.value)} {metric.unit}" if metric else None
