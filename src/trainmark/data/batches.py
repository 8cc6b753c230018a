"""The part of a pipeline that turns example numbers into pixels."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trainmark.data.dataset import Integers, Pixels


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one batch."""

    positions: range
    examples: Integers  # a filler overwrites those that it replaces
    draws: NDArray[np.float64]
    images: Pixels

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.positions[part], self.examples[part], self.draws[part], self.images[part])


@dataclass
class Filled:
    bytes_read: int = 0
    bad: list[int] = field(default_factory=list)


class BatchBuilder(Protocol):
    draws: int  # random numbers for each example
    rows_per_task: int | None  # None: so cheap that handing it to a thread would cost more
    cache_resolution: int | None
    cache_bytes: int | None

    def fill(self, rows: Rows) -> Filled: ...
