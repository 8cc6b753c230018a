"""Windows of work from a log's many rows, in constant memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.core.events import Block
from trainmark.interop.logs.run import TrainingRun
from trainmark.timing.intervals import Series
from trainmark.timing.meter import MEASURE, WARMUP

MAX_BLOCKS = 1024
STEPS_PER_EPOCH = 2.0**32  # more than any epoch has, so that one number orders both
OUTLIER = 4  # times the median rate, or that many times below it
MAX_FAST_SHARE = 1 / 3  # of the steps; with more, the log does not show which rate is the usual one
START_UP = 2  # times slower than the rest
_NEIGHBOURS = 1024  # the windows whose median a window is compared with


def columns(rows: list[tuple[str, ...]]) -> Series:
    return np.array(list(zip(*rows, strict=True)), float)


class StepTracker:
    """Finds from step numbers which rows are new, which repeat, and where another run begins."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.furthest = -1.0
        self.repeats = 0
        self._rows = self._differing = 0
        self._last_figure = np.nan

    def advance(self, positions: Series, figures: Series) -> tuple[NDArray[np.intp], int]:
        """The indices of this run's new rows, and how many rows are this run's."""
        if self.first is None:
            self.first = float(positions[0])
        reached = np.maximum.accumulate(np.concatenate([[self.furthest], positions]))
        restarts = np.flatnonzero((positions <= self.first) & (positions < reached[:-1]))
        count = int(restarts[0]) if len(restarts) else len(positions)
        is_new = positions[:count] > reached[:count]
        figures = np.concatenate([[self._last_figure], figures[:count]])
        self.furthest, self._last_figure = float(reached[count]), figures[-1]
        self.repeats += int((~is_new).sum())
        self._differing += int((~is_new & (np.diff(figures) != 0)).sum())
        self._rows += count
        return np.flatnonzero(is_new), count

    @property
    def several_printed(self) -> bool:
        """Two ranks repeat half of the rows. A job that resumes repeats only a few."""
        return self._differing * 5 > self._rows


class Windows:
    """Sums of steps, work and seconds, without the start-up and the falsely fast windows."""

    def __init__(self, *, long_start_up: bool = False) -> None:
        self.start_up: Series | None = None
        self.count = self.unusable = self.fast = self.slow = 0
        self.first_slow: list[int] = []  # the indices of the slow ones among the first neighbours
        self._long_start_up = long_start_up  # so slow windows right after the first belong to it
        self._steps = self._fast_steps = 0.0
        self._pending = np.zeros((3, 0))
        self._blocks = np.zeros((3, MAX_BLOCKS))
        self._per_block = 1

    def add(self, steps: Any, work: Any, seconds: Any) -> None:
        """The first is the start-up window, unless `start_up` has been set."""
        table = np.array([steps, work, seconds], float).reshape(3, -1)
        if self.start_up is None and table.size:
            self.start_up, table = np.nan_to_num(table[:, 0], posinf=0), table[:, 1:]
        usable = (np.isfinite(table) & (table > 0)).all(axis=0)
        self.unusable += int((~usable).sum())
        self._pending = np.hstack([self._pending, table[:, usable]])
        while self._pending.shape[1] >= 2 * _NEIGHBOURS:
            self._take(_NEIGHBOURS)

    def close(self) -> None:
        if self._pending.size:
            self._take(self._pending.shape[1])

    def _take(self, count: int) -> None:
        table, self._pending = np.hsplit(self._pending, [count])
        rates = table[1] / table[2]
        order = np.argsort(rates)
        steps = np.cumsum(table[0, order])
        median = rates[order[np.searchsorted(steps, steps[-1] / 2)]]
        fast, slow = rates > median * OUTLIER, rates * OUTLIER < median
        first = 0
        if not self._steps:
            first = int(np.argmax(rates * START_UP >= median)) if self._long_start_up else 0
            self.start_up = table[:, :first].sum(axis=1) + self.start_up
            self.first_slow = (first + np.flatnonzero(slow[first:])).tolist()
        self.fast += int(fast.sum())
        self.slow += int(slow[first:].sum())
        self._steps += steps[-1]
        self._fast_steps += table[0, fast].sum()
        self._sum(table[:, first:][:, ~fast[first:]])

    def _sum(self, table: Series) -> None:
        total = self.count + table.shape[1]
        while total > self._per_block * MAX_BLOCKS:
            pairs = self._blocks.reshape(3, -1, 2).sum(axis=2)
            self._blocks = np.hstack([pairs, np.zeros_like(pairs)])
            self._per_block *= 2
        places = np.arange(self.count, total) // self._per_block
        self._blocks += [np.bincount(places, row, MAX_BLOCKS) for row in table]
        self.count = total

    @property
    def rate(self) -> float | None:
        return float(self._blocks[1].sum() / self._blocks[2].sum()) if self.count else None

    @property
    def few_are_fast(self) -> bool:
        return self._fast_steps <= self._steps * MAX_FAST_SHARE

    def blocks(self, scale: float) -> Iterator[Block]:
        phases = [] if self.start_up is None else [(WARMUP, self.start_up)]
        phases += [(MEASURE, block) for block in self._blocks.T[self._blocks[0] > 0]]
        for phase, block in phases:
            steps, work, seconds = block.tolist()
            yield Block(phase=phase, steps=int(steps), work=work * scale, seconds=seconds)


class WindowedRun(TrainingRun):
    """A run whose rate is its windows' total work over their total time."""

    def __init__(self) -> None:
        super().__init__()
        self.step_tracker = StepTracker()
        self.windows = Windows()
        self.scale = 1.0  # the job's work for each unit of the windows' work

    def close(self) -> None:
        self.windows.close()
        self.ranks.steps_repeat |= self.step_tracker.several_printed

    @property
    def rate(self) -> float | None:
        own = self.windows.rate
        return own * self.scale if own and not self.rate_withheld else None

    def amounts_unknown(self) -> None:
        """Without the work in a step, the windows' weights are right but their sizes are not."""
        self.metric("samples", None, self.unit)
        self.metric("seconds", None, "s")
        self.metric("step_time_mean", None, "s", "lower")

    def steps_unknown(self) -> None:
        self.metric("steps", None, "steps")
        self.metric("warmup_steps", None, "steps")
        self.metric("step_time_mean", None, "s", "lower")

    def require_single_rank(self, pattern: str, evidence: str | None = None) -> None:
        """For a format that does not say whose rate it prints. `pattern` would read its rows."""
        if evidence := evidence or self.ranks.several_printed() or self.ranks.several_launched():
            self.withhold_rate(
                f"{evidence} The log does not say whether a rate is one rank's or the whole job's. "
                f"Read it with --pattern '{pattern}', or with job_rate in place of rank_rate."
            )

    def check_windows(self, windows: Windows) -> None:
        if windows.unusable:
            # Leaving out a stall would flatter the rest.
            self.withhold_rate(f"{windows.unusable:,} window(s) have no positive, finite rate.")
        if not windows.few_are_fast:
            self.withhold_rate(
                f"{windows.fast:,} of {windows.fast + windows.count:,} windows are over {OUTLIER} "
                "times as fast as the rest, so the log does not show which rate is right."
            )
        elif windows.fast:
            self.notes.append(
                f"{windows.fast:,} window(s) over {OUTLIER} times as fast as the median were "
                "left out."
            )

    def conclude(self) -> None:
        self.check_windows(self.windows)
        if not self.windows.count:
            self.fail("incomplete", "The log has only the start-up window, which gives no rate.")
        if self.step_tracker.repeats and not self.rate_withheld:
            self.notes.append(
                f"{self.step_tracker.repeats:,} repeated window(s) were counted only once."
            )

    def blocks(self) -> Iterator[Block]:
        return self.windows.blocks(self.scale)
