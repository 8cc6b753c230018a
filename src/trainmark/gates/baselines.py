"""Baseline files: the runs that later ones are compared with, and where they came from."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.files import replacing
from trainmark.core.result import SCHEMA_VERSION, Result, require_known_schema
from trainmark.core.version import trainmark_facts
from trainmark.store.decoding import checked, checked_result, parsed

KIND = "trainmark baseline"
MAX_BYTES = 64 * 2**20


@dataclasses.dataclass
class _Header:
    schema_version: int = 0


@dataclasses.dataclass
class _Contents:
    runs: list[Any]


def save_baseline(
    file: Path, results: Sequence[Result], note: str | None = None, replace: bool = False
) -> dict[str, Any]:
    if file.exists():
        load_baseline(file)  # never write over anything else
        if not replace:
            raise UsageError(f"{file} exists. Give --replace to make these runs the baseline.")
    for result in results:
        if result.status != "ok":
            raise RunError(
                f"Run {result.id} has the status {result.status}, so it cannot be a baseline."
            )
    bulky: dict[str, Any] = {"monitors": {}, "diagnosis": {}, "evaluations": [], "phases": {}}
    document = {
        "kind": KIND,
        "schema_version": SCHEMA_VERSION,
        "saved": f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
        "saved_by": trainmark_facts(),
        "note": note,
        "runs": [dataclasses.replace(result, **bulky).to_dict() for result in results],
    }
    text = json.dumps(document, indent=1) + "\n"
    if len(text) > MAX_BYTES:
        raise UsageError(f"These runs are over a baseline's limit of {MAX_BYTES // 2**20} MiB.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(text)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from None
    return document


def load_baseline(file: Path) -> tuple[Result, ...]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
        document = parsed(file.read_bytes())
        if not isinstance(document, dict) or document.get("kind") != KIND:
            raise ValueError("`trainmark baseline save` did not write it")
        require_known_schema(checked(_Header, document).schema_version)
        runs = tuple(map(checked_result, checked(_Contents, document).runs))
        if not runs or any(run.status != "ok" for run in runs):
            raise ValueError("it must hold at least one run, and only successful ones")
    except (OSError, RecursionError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {file} as a baseline: {cause}.") from None
    return runs
