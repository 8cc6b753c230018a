"""Tables of several runs: the points of a sweep, and the list of stored runs."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.figures import HARDWARE_METRICS, figure_heading, figure_text
from trainmark.report.summary import print_stored
from trainmark.report.text import UNKNOWN, amount, console, number, print_line, printable, table
from trainmark.report.titles import sizes, subject, where, work
from trainmark.store import Store

_EXTRA_COLUMNS = {"bus_bandwidth": "Bus"} | HARDWARE_METRICS
_COST = "cost_per_million_samples"

Reader = Callable[[Result], str | None]

_HEADERS = "Run Status Model Framework Device Precision Batch {} Host Labels"
_RIGHT = ("Batch", "Throughput", "Result")
_KEPT = ("Status", "Model", "Throughput", "Result")
_WIDEST_PADDING = 60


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
        "Cost per million": lambda result: number(cost) if (cost := result.value(_COST)) else None,
        **{title: partial(_with_unit, name=name) for name, title in _EXTRA_COLUMNS.items()},
    }
    return {heading: read for heading, read in readers.items() if any(map(read, done))}


def _doubts(result: Result) -> str:
    kinds = dict.fromkeys(doubt.kind for doubt in result.diagnosis.doubts)
    return ", ".join(kinds).replace("_", " ")


def _points(results: Sequence[Result]) -> dict[str, list[str]]:
    """By heading, whatever differs between the points; for a lone point, whatever names it."""
    in_bytes = results[0].benchmark in ("allreduce", "bandwidth")
    readers: dict[str, Callable[[Result], str]] = {
        "Host": lambda result: ", ".join(result.spec.host),
        "Device": _device,
        "Bytes" if in_bytes else "Size": _size,
    }
    columns = {heading: list(map(read, results)) for heading, read in readers.items()}
    differing = {heading: cells for heading, cells in columns.items() if len(set(cells)) > 1}
    return differing or {heading: cells for heading, cells in columns.items() if any(cells)}


def _device(result: Result) -> str:
    index, gpu = result.spec.device_index, result.machine.gpu
    return "" if index is None else f"{index} {gpu.uuid}" if gpu else f"{index}"


def _size(result: Result) -> str:
    return "×".join(f"{each:,}" for each in sizes(result.spec))


def _with_unit(result: Result, name: str) -> str | None:
    return amount(value, result.metrics[name].unit) if (value := result.value(name)) else None


def format_run_list(results: Iterable[Result]) -> str:
    """Empty if there are no runs."""
    return _run_list([(result.id, json.dumps(_cells(result))) for result in results])


def format_stored_runs(store: Store, names: list[str] | None, warn: Callable[[str], None]) -> str:
    """The same for these folders or else all, from the index."""
    from trainmark.store.index import Index

    index = Index(store, "list", _cells, warn, brief=True)
    runs = list(index.summaries(index.names if names is None else names))
    index.save()
    return _run_list(runs)


def _run_list(runs: list[tuple[str, str]]) -> str:
    """From each run's name and `_cells` as JSON. Rich would take a millisecond a row.

    Where it is wider than the terminal, what all the runs share moves to a line below.
    """
    if not runs:
        return ""
    distinct = list({cells: None for _, cells in runs})  # in a large store, far fewer than the runs
    headings, *cells = zip(*json.loads(f"[{','.join(distinct)}]"), strict=True)
    first, *headers = _HEADERS.format("Result" if "Result" in headings else "Throughput").split()
    columns = [(header, *own) for header, own in zip(headers, cells, strict=True)]
    width = _width([first, *(name for name, _ in runs)])
    shared = []
    if width + sum(_width(column) + 2 for column in columns) > console().width:
        shared = [each for each in columns if each[0] not in _KEPT and len(set(each[1:])) == 1]
        columns = [each for each in columns if each not in shared]
    layout = "".join(f"  %{'' if each[0] in _RIGHT else '-'}{_width(each)}s" for each in columns)
    header, *rests = ((layout % row).rstrip() for row in zip(*columns, strict=True))
    rest_of = dict(zip(distinct, rests, strict=True))
    lines = [first.ljust(width) + header]
    lines += [_one_line(name).ljust(width) + rest_of[cells] for name, cells in runs]
    if facts := [
        f"{name.lower()} {cell}" for name, cell, *_ in shared if cell not in ("", UNKNOWN)
    ]:
        lines += ["", f"All: {', '.join(facts)}"]
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", " ")


def _width(column: Iterable[str]) -> int:
    return min(max(map(len, column)), _WIDEST_PADDING)


def _cells(result: Result) -> list[str]:
    """The heading that its figure needs, and its row after the id."""
    spec = result.spec
    cells = [
        figure_heading([result]),
        result.status,
        subject(result),
        *(spec.framework, spec.device, spec.precision, spec.batch_size),
        figure_text(result, margin=False) if result.status == "ok" else None,
        result.machine.hostname,
        " ".join(f"{key}={value}" for key, value in result.labels.items()),
    ]
    return [UNKNOWN if cell is None else _one_line(str(cell)) for cell in cells]
