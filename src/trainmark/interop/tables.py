"""CSV that a spreadsheet shows as it is, and our own table of runs."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from trainmark.core.errors import UsageError
from trainmark.core.result import Result

Cells = Mapping[str, Any]

MAX_COLUMNS = 16_384  # Excel's limit. It also keeps a label for each run from costing n² cells.

OWN = ("id", "started", "benchmark", "status", "error")
HEADLINE = ("throughput", *(f"throughput.{key}" for key in ("unit", "low", "high", "interval")))
_SECTIONS = (
    "labels",
    "suite",
    "spec",
    "model",
    "data",
    "source",
    "settings",
    "machine",
    "software",
)


def write_table(out: IO[str], rows: Callable[[], Iterable[Cells]], first: Sequence[str]) -> None:
    """The other columns follow `first`, sorted. `rows` is called twice, so that none is kept."""
    names = set(first)
    for row in rows():
        names.update(row)
        if len(names) > MAX_COLUMNS:
            raise UsageError(
                f"That needs over {MAX_COLUMNS:,} columns. Export JSON, or fewer runs."
            )
    columns = [*first, *sorted(names.difference(first))]
    writer = csv.writer(out)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, map(row.get, columns)) for row in rows())


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False) if value else None
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\ufffd")  # which Python 3.10's writer refuses
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if is_formula else text


def write_runs(out: IO[str], results: Sequence[Result]) -> None:
    write_table(out, lambda: map(flat_row, results), (*OWN, *HEADLINE))


def flat_row(result: Result) -> Cells:
    row = {key: getattr(result, key) for key in (*OWN, "invocation")}
    row["notes"] = " ".join(result.notes)
    for name, metric in result.metrics.items():
        column = name if name == "throughput" else f"metrics.{name}"
        row |= {column: metric.value, f"{column}.unit": metric.unit}
        if metric.interval:
            row |= {f"{column}.{key}": getattr(metric, key) for key in ("low", "high", "interval")}
    for section in _SECTIONS:
        row.update(_flat(section, getattr(result, section) or {}))
    return row


def _flat(prefix: str, facts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in facts.items():
        if isinstance(value, dict):
            yield from _flat(f"{prefix}.{key}", value)
        elif value is not None and value != []:
            yield f"{prefix}.{key}", value
