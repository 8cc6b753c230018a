"""How far training has come, and what falls due along the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.core import pauses
from trainmark.spec.notation import whole_steps


@dataclass
class Position:
    """Counts that go on across a resume."""

    step: int = 0
    examples: int = 0
    earlier_seconds: float = 0.0
    began: float = field(default_factory=pauses.clock)

    @property
    def seconds(self) -> float:
        """Wall time spent training, with compilation, evaluation and checkpoints."""
        return self.earlier_seconds + pauses.clock() - self.began


class Periodic:
    """Falls due at each multiple of a period in steps, or at listed steps, from the very first."""

    def __init__(self, position: Position, period: float | None, at: Sequence[int] = ()) -> None:
        self.position, self._period, self._at = position, period, at
        self.mark_done()

    def mark_done(self) -> None:
        self.done_at = self.position.step
        self._due = min((step for step in self._at if step > self.done_at), default=None)
        if self._period:
            passed = math.floor(round(self.done_at / self._period, 6))
            self._due = max(whole_steps((passed + 1) * self._period), self.done_at + 1)

    def steps_until_due(self) -> int | None:
        return None if self._due is None else self._due - self.position.step

    def is_due(self) -> bool:
        return self._due is not None and self.position.step >= self._due
