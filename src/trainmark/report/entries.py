"""Runs as every form of report lists them: with their gates' verdicts, and how urgent they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from trainmark.core.errors import DAMAGE, UsageError
from trainmark.core.result import Metric, Result
from trainmark.report.figures import doubts_of, valid_rate
from trainmark.report.titles import where, work
from trainmark.store import read_verdicts
from trainmark.store.selection import Run

_URGENT_FIRST = ("not ok", "error", "fail", "inconclusive", "doubted", "pass", "ok")


@dataclass(frozen=True)
class Gate:
    gate: Any
    verdict: Literal["pass", "fail", "inconclusive", "error"]
    reason: str | None = None


@dataclass(frozen=True)
class Entry:
    result: Result
    folder: Path | None
    work: str
    where: str
    rate: Metric | None  # None unless the run is ok
    gates: list[Gate]
    doubts: list[str]

    @property
    def verdict(self) -> str | None:
        """The worst of its gates'."""
        return min((gate.verdict for gate in self.gates), key=_URGENT_FIRST.index, default=None)

    @property
    def urgency(self) -> int:
        """Lowest for what most needs attention."""
        status = "ok" if self.result.status == "ok" else "not ok"
        states = [status, self.verdict, "doubted" if self.doubts else None]
        return min(map(_URGENT_FIRST.index, filter(None, states)))


def entries_of(runs: Iterable[Run], warn: Callable[[str], None]) -> list[Entry]:
    """A run that makes no sense is named, and does not hide the others."""
    entries = []
    for result, folder in runs:
        try:
            titles = work(result), where(result)
            gates = _gates(folder, warn) if folder else []
            entries.append(
                Entry(result, folder, *titles, valid_rate(result), gates, doubts_of(result))
            )
        except DAMAGE as error:
            warn(f"Run {result.id} is damaged, and is left out: {error!r}")
    return entries


def _gates(folder: Path, warn: Callable[[str], None]) -> list[Gate]:
    try:
        return msgspec.convert(read_verdicts(folder), list[Gate])
    except (UsageError, msgspec.ValidationError) as error:
        warn(f"The gate verdicts of {folder.name} are damaged: {error}")
        return [Gate("verdicts", "error", "They cannot be read.")]
