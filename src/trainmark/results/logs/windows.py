"""Windows of work from a log's many rows, in constant memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.core.events import Event
from trainmark.results.logs.run import TrainingRun
from trainmark.timing.intervals import Series
from trainmark.timing.meter import MEASURE, WARMUP

MOST_BLOCKS = 1024
_OVERFLOWED = np.iinfo(np.int64).max
STEPS_PER_EPOCH = 2.0**32  # more than any epoch has, so that one number orders both


def columns(rows: list[tuple[str, ...]]) -> Series:
    return np.array([_numbers(column) for column in zip(*rows, strict=True)], float)


def _numbers(column: tuple[str, ...]) -> NDArray[Any]:
    if (digits := "".join(column)).isascii() and digits.isdigit():
        integers = np.fromstring(" ".join(column), np.int64, sep=" ")  # several times faster
        if integers.max() < _OVERFLOWED:
            return integers
    return np.array(column, float)


class Progress:
    """Tells from step numbers which rows are new, which repeat, and where another run begins."""

    def __init__(self) -> None:
        self.first: float | None = None
        self._furthest = -1.0
        self.repeats = 0

    def advance(self, positions: Series) -> tuple[NDArray[np.intp], int]:
        """The indices of this run's new rows, and how many rows are this run's."""
        if self.first is None:
            self.first = float(positions[0])
        reached = np.maximum.accumulate(np.concatenate([[self._furthest], positions]))
        restarts = np.flatnonzero((positions <= self.first) & (positions < reached[:-1]))
        count = int(restarts[0]) if len(restarts) else len(positions)
        new = np.flatnonzero(positions[:count] > reached[:count])
        self._furthest = float(reached[count])
        self.repeats += count - len(new)
        return new, count


class WindowedRun(TrainingRun):
    """A run whose rate is its windows' total work over their total time."""

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress()
        self.start_up: Series | None = None  # steps, work and seconds, as in each block
        self.windows = 0
        self._blocks = np.zeros((3, MOST_BLOCKS))
        self._per_block = 1
        self._unusable = 0

    def add_windows(self, steps: Series, work: Series, seconds: Series) -> None:
        """The first is the start-up window, unless `start_up` has been set."""
        table = np.array([steps, work, seconds])
        if self.start_up is None and len(steps):
            self.start_up, table = np.nan_to_num(table[:, 0], posinf=0), table[:, 1:]
        usable = (np.isfinite(table) & (table > 0)).all(axis=0)
        self._unusable += int((~usable).sum())
        table = table[:, usable]
        total = self.windows + table.shape[1]
        while total > self._per_block * MOST_BLOCKS:
            pairs = self._blocks.reshape(3, -1, 2).sum(axis=2)
            self._blocks = np.hstack([pairs, np.zeros_like(pairs)])
            self._per_block *= 2
        places = np.arange(self.windows, total) // self._per_block
        self._blocks += [np.bincount(places, row, MOST_BLOCKS) for row in table]
        self.windows = total

    def add_rates(self, steps: Series, rates: Series, batch: int | None) -> None:
        work = steps * (batch or 1)
        self.add_windows(steps, work, work / rates)

    def amounts_unknown(self) -> None:
        """Without the work in a step, the windows' weights are right but their sizes are not."""
        self.metric("samples", None, self.unit)
        self.metric("seconds", None, "s")
        self.metric("step_time_mean", None, "s", "lower")

    def steps_unknown(self) -> None:
        self.metric("steps", None, "steps")
        self.metric("warmup_steps", None, "steps")
        self.metric("step_time_mean", None, "s", "lower")

    def conclude(self) -> None:
        if self._unusable:
            # Leaving out a stall would flatter the rest.
            self.fail("invalid", f"{self._unusable:,} window(s) have no positive, finite rate.")
        if not self.windows:
            self.fail("incomplete", "The log has only the start-up window, which gives no rate.")
        if self.progress.repeats:
            self.notes.append(
                f"{self.progress.repeats:,} window(s) printed again were counted once. If each "
                "rank prints its own rate, this is one rank's rate and not the job's."
            )

    def blocks(self) -> Iterator[Event]:
        phases = [] if self.start_up is None else [(WARMUP, self.start_up)]
        phases += [(MEASURE, block) for block in self._blocks.T[self._blocks[0] > 0]]
        for phase, block in phases:
            steps, work, seconds = block.tolist()
            amounts = {"steps": int(steps), "work": work, "seconds": seconds}
            yield {"event": "block", "phase": phase, **amounts}
