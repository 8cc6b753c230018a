"""The points of a sweep over sizes, devices or hosts, as a table."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.hardware import FIGURES
from trainmark.report.rates import figure_heading, figure_text
from trainmark.report.summary import print_stored
from trainmark.report.text import amount, number, print_line, table
from trainmark.report.titles import where, work

_BESIDE = {"bus_bandwidth": "Bus"} | FIGURES
_COST = "cost_per_million_samples"

Reader = Callable[[Result], str | None]


def print_sweep(out: Console, results: Sequence[Result], store: Path) -> None:
    """What all the points share is the heading, and what differs is a column."""
    points = _points(results)
    done = [result for result in results if result.status == "ok"]
    is_by_size = bool(points.keys() & {"Bytes", "Size"})
    figures = _figures(done)
    right = ("Bytes", "Size", *figures)
    columns = dict(figures)
    if any(map(_doubts, done)):
        columns["Doubts"] = _doubts
    titles: dict[str, Reader] = {"Work": lambda result: work(result, is_by_size), "On": where}
    for (heading, read), style in zip(titles.items(), ("bold", ""), strict=True):
        if len(set(map(read, done))) > 1:  # hosts differ in devices and automatic choices
            columns[heading] = read
        elif title := read((done or results)[0]):
            print_line(out, title, style)
    rows: list[list[object]] = []
    for result, *point in zip(results, *points.values(), strict=True):
        cells = [read(result) for read in columns.values()] if result.status == "ok" else []
        rows.append([*point, result.status, *cells])
    out.print()
    out.print(table([*points, "Status", *columns], rows, right))
    print_stored(out, store)


def _figures(done: Sequence[Result]) -> dict[str, Reader]:
    """By heading, those that any point has."""
    readers: dict[str, Reader] = {
        "Step": partial(_with_unit, name="step_time_mean"),
        figure_heading(done): figure_text,
        "Cost a million": lambda result: number(cost) if (cost := result.value(_COST)) else None,
        **{title: partial(_with_unit, name=name) for name, title in _BESIDE.items()},
    }
    return {heading: read for heading, read in readers.items() if any(map(read, done))}


def _doubts(result: Result) -> str:
    kinds = dict.fromkeys(doubt["kind"] for doubt in result.diagnosis.get("doubts", []))
    return ", ".join(kinds).replace("_", " ")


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
    return amount(value, result.metrics[name].unit) if (value := result.value(name)) else None
