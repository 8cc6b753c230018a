"""The formats of `results export`."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import IO

from trainmark.core.result import Result
from trainmark.interop import tables
from trainmark.interop.perfkit import export


def write_json(out: IO[str], results: Iterable[Result]) -> None:
    """One list, with a Result on each line."""
    out.write("[")
    for index, result in enumerate(results):
        out.write(f"{',' if index else ''}\n{json.dumps(result, default=vars)}")
    out.write("\n]\n")


WRITERS: dict[str, Callable[[IO[str], Sequence[Result]], None]] = {
    "json": write_json,
    "csv": tables.write_runs,
    "perfkit": export.write_lines,
    "perfkit-csv": export.write_csv,
}
