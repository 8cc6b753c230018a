"""The short runs of a search, each a fresh process outside the user's store."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Block, Event, Listener, Paused, ProcessStarted, Progress
from trainmark.core.result import Result
from trainmark.runner import run_spec
from trainmark.runner.turns import NoTurnsError, paired_rate, run_pair
from trainmark.spec.command_line import flags_for
from trainmark.spec.train import TrainSpec
from trainmark.store import Store
from trainmark.timing.meter import COMPILE, WARMUP

_HOPELESS = 0.8  # of the rate to beat
_MIN_BLOCKS = 4

Changes = Mapping[str, Any]  # to the starting point


@dataclass(frozen=True)
class Trial:
    changes: Changes
    status: str  # a Result's, or `dropped` or `refused`
    seconds: float
    rate: float | None = None
    error: str | None = None
    result: Result | None = None


class _HopelessError(Exception):
    def __init__(self, rate: float) -> None:
        self.rate = rate


def hopeless_rate(blocks: Sequence[Block], to_beat: float, least_seconds: float) -> float | None:
    """A trial's recent rate, once that is plainly behind. Its slow start is left out."""
    timed = [block for block in blocks if block.phase not in (COMPILE, WARMUP)]
    if len(timed) < _MIN_BLOCKS or sum(block.seconds for block in timed) < least_seconds:
        return None
    recent = timed[len(timed) // 2 :]
    rate = sum(block.work for block in recent) / sum(block.seconds for block in recent)
    return rate if rate < _HOPELESS * to_beat else None


def title_of(changes: Changes) -> str:
    return " ".join(flags_for("train", changes)) or "the starting point"


class Trials:
    """The budget runs from the first worker's start, so without renting, installing or pauses."""

    def __init__(self, start: TrainSpec, budget: float, listener: Listener) -> None:
        self._start, self._budget, self._listener = start, budget, listener
        self._started: float | None = None
        self.whole_because: str | None = None  # close calls could not take turns

    @property
    def spent(self) -> float:
        return 0.0 if self._started is None else time.monotonic() - self._started

    @property
    def remaining(self) -> float:
        return self._budget - self.spent

    def run(self, changes: Changes, limit: float | None, to_beat: float | None = None) -> Trial:
        """For at most `limit` seconds, and only while it may yet beat that rate."""
        before, blocks = self.spent, list[Block]()
        least_seconds = (self._start.max_time or 1.5) / 3

        def listen(event: Event) -> None:
            self._update_clock(event)
            if isinstance(event, Block) and to_beat:
                blocks.append(event)
                if rate := hopeless_rate(blocks, to_beat, least_seconds):
                    raise _HopelessError(rate)

        self._report_progress(f"{'Measuring' if limit is None else 'Trying'} {title_of(changes)}")
        try:
            result = _only(run_spec(self._spec(changes, limit), None, listen))
        except _HopelessError as behind:
            return Trial(changes, "dropped", self.spent - before, behind.rate)
        except UsageError as error:
            if not changes:
                raise
            return Trial(changes, "refused", self.spent - before, error=str(error))
        return _trial(changes, result, self.spent - before)

    def run_by_turns(self, one: Changes, other: Changes, limit: float) -> list[Trial]:
        """For at most `limit` seconds each. Empty if they cannot; a failure ends the other."""
        if self.whole_because:
            return []
        self._report_progress(f"Trying {title_of(one)} by turns with {title_of(other)}")
        before, specs = self.spent, (self._spec(one, limit), self._spec(other, limit))
        try:
            results = run_pair(*specs, None, self._update_clock)
        except NoTurnsError as error:
            self.whole_because = str(error)
            return []
        pairs = zip((one, other), results, strict=True)
        return [_trial(own, _only([r]), (self.spent - before) / 2) for own, r in pairs if r]

    def _spec(self, changes: Changes, limit: float | None) -> TrainSpec:
        timeout = min(filter(None, (limit, self._start.timeout)), default=None)
        return dataclasses.replace(self._start, **changes, repeats=1, timeout=timeout, upload=None)

    def run_and_store(self, changes: Changes, repeats: int, store: Store) -> Result:
        self._report_progress(f"Measuring {title_of(changes)}")
        spec = dataclasses.replace(self._start, **changes, repeats=repeats)
        return _only(run_spec(spec, store, self._update_clock))

    def _update_clock(self, event: Event) -> None:
        if isinstance(event, ProcessStarted) and self._started is None:
            self._started = time.monotonic()
        elif isinstance(event, Paused) and self._started is not None:
            self._started += event.seconds

    def _report_progress(self, text: str) -> None:
        self._listener(Progress(text))


def _trial(changes: Changes, result: Result, seconds: float) -> Trial:
    rate = paired_rate(result).value if result.status == "ok" else None
    return Trial(changes, result.status, seconds, rate, result.error, result)


def _only(results: list[Result]) -> Result:
    if results[0].status == "interrupted":
        raise KeyboardInterrupt
    return results[0]
