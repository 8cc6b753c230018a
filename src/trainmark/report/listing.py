"""Stored runs, a line each."""

from collections.abc import Iterable

from trainmark.core.result import Result
from trainmark.report.rates import rate_text
from trainmark.report.text import UNKNOWN, printable
from trainmark.report.titles import subject

_HEADERS = "Run Status Model Framework Device Precision Batch Throughput Host Labels"
_RIGHT = ("Batch", "Throughput")
_WIDEST_PADDING = 60


def listing(results: Iterable[Result]) -> str:
    """Laid out here, since Rich takes a millisecond a row. Empty if there are no runs."""
    rows = [headers := _HEADERS.split(), *map(_row, results)]
    widths = (min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True))
    layout = "  ".join(
        f"{{:{'>' if header in _RIGHT else '<'}{width}}}"
        for header, width in zip(headers, widths, strict=True)
    )
    lines = (layout.format(*row).rstrip().replace("\n", " ") + "\n" for row in rows)
    return printable("".join(lines)) if len(rows) > 1 else ""


def _row(result: Result) -> list[str]:
    cells = [
        result.id,
        result.status,
        subject(result),
        *map(result.spec.get, ("framework", "device", "precision", "batch_size")),
        rate_text(result) if result.status == "ok" and result.value("throughput") else None,
        result.machine.get("hostname"),
        " ".join(f"{key}={value}" for key, value in result.labels.items()),
    ]
    return [UNKNOWN if cell is None else str(cell) for cell in cells]
