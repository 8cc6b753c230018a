"""Files that hold Results already: our own JSON, and PerfKit's lines."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.results.exchange.perfkit_import import read_perfkit
from trainmark.results.store import DAMAGE, checked_result, is_id, read_results

MOST_BYTES = 2**31


class Entry(NamedTuple):
    result: Result
    lines: str | None = None  # those that it was made from
    original: str | None = None  # the id of the run of ours that they were made from


def kind_of(head: bytes) -> str | None:
    """`json` or `perfkit`, by a file's start; None for a log."""
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    first_line = text.partition("\n")[0]
    if text.startswith("{") and all(f'"{key}"' in first_line for key in ("metric", "unit", "test")):
        return "perfkit"
    is_ours = (
        re.match(r'(\[\s*)?\{\s*"', text) and '"schema_version"' in text and '"requested"' in text
    )
    return "json" if is_ours or re.fullmatch(r"\[\s*\]\s*", text) else None


def read_entries(kind: str, file: Path, name: str) -> list[Entry]:
    try:
        entries = list(map(Entry, read_results(file)) if kind == "json" else _perfkit(file))
        for entry in entries:
            if not is_id(entry.result.id):  # it names a folder in the store
                raise ValueError(f"{entry.result.id[:80]!r} is not a run's id")
            datetime.fromisoformat(entry.result.started.replace("Z", "+00:00"))
    except UsageError as error:
        raise UsageError(str(error).replace(str(file), name)) from None
    except DAMAGE as error:
        raise UsageError(f"Cannot read {name}: {error}.") from None
    return entries


def _perfkit(file: Path) -> Iterator[Entry]:
    content = file.read_bytes()
    for result, run in read_perfkit(content.decode(json.detect_encoding(content)).split("\n")):
        checked_result(result.to_dict())  # or a bad status would be stored, and unreadable
        original = run[0].run_uri if run[0].is_ours and is_id(run[0].run_uri) else None
        yield Entry(result, "".join(f"{sample.line}\n" for sample in run), original)
