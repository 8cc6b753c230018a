"""The process that runs one benchmark, and the ranks that it forks."""

from dataclasses import dataclass
from typing import Any

from trainmark.spec.plan import Plan


@dataclass(frozen=True, kw_only=True)
class WorkerRequest:
    """What an agent writes to its worker's standard input."""

    benchmark: str
    options: dict[str, Any]  # the Spec's
    plan: Plan
    repeat: int
    scratch: str  # a folder that the agent removes
    channels: tuple[int, ...]  # descriptors for events: the worker's, then one for each rank
    pauses: int  # the descriptor for `pauses.attach`
    turns: int | None = None  # and for `turns.attach`

    @property
    def descriptors(self) -> list[int]:
        return [each for each in (*self.channels, self.pauses, self.turns) if each is not None]
