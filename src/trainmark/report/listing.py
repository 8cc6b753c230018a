"""Stored runs, a line each."""

from collections.abc import Iterable

from trainmark.core.result import Result
from trainmark.report.rates import figure_heading, figure_text, main_figure
from trainmark.report.text import UNKNOWN, console, printable
from trainmark.report.titles import subject

_HEADERS = "Run Status Model Framework Device Precision Batch {} Host Labels"
_RIGHT = ("Batch", "Throughput", "Result")
_KEPT = ("Run", "Status", "Model", "Throughput", "Result")
_WIDEST_PADDING = 60


def listing(results: Iterable[Result]) -> str:
    """Laid out here, since Rich takes a millisecond a row. Empty if there are no runs.

    Where it is wider than the terminal, what all the runs share moves to a line below.
    """
    rows, examples = [], {}  # a large store's Results are not all kept
    for result in results:
        rows.append(_row(result))
        examples[main_figure(result)] = result
    headers = _HEADERS.format(figure_heading(examples.values())).split()
    columns = list(zip(headers, *rows, strict=True))
    if len(columns[0]) == 1:
        return ""
    shared = []
    if sum(_width(column) + 2 for column in columns) - 2 > console().width:
        shared = [each for each in columns if each[0] not in _KEPT and len(set(each[1:])) == 1]
        columns = [each for each in columns if each not in shared]
    layout = "  ".join(
        f"{{:{'>' if column[0] in _RIGHT else '<'}{_width(column)}}}" for column in columns
    )
    lines = [layout.format(*row).rstrip() for row in zip(*columns, strict=True)]
    if facts := [
        f"{name.lower()} {cell}" for name, cell, *_ in shared if cell not in ("", UNKNOWN)
    ]:
        lines += ["", f"All: {', '.join(facts)}"]
    return printable("".join(line.replace("\n", " ") + "\n" for line in lines))


def _width(column: Iterable[str]) -> int:
    return min(max(map(len, column)), _WIDEST_PADDING)


def _row(result: Result) -> list[str]:
    cells = [
        result.id,
        result.status,
        subject(result),
        *map(result.spec.get, ("framework", "device", "precision", "batch_size")),
        figure_text(result, margin=False) if result.status == "ok" else None,
        result.machine.get("hostname"),
        " ".join(f"{key}={value}" for key, value in result.labels.items()),
    ]
    return [UNKNOWN if cell is None else str(cell) for cell in cells]
