"""The short runs of a search, each a fresh process outside the user's store."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Event, Listener, Progress
from trainmark.core.result import Result
from trainmark.runner import run_spec
from trainmark.spec.command_line import flags_for
from trainmark.spec.train import TrainSpec
from trainmark.store import Store
from trainmark.tune.candidates import hopeless_rate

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


def title_of(changes: Changes) -> str:
    return " ".join(flags_for("train", changes)) or "the starting point"


class Trials:
    """The budget runs from the first worker's start: renting and installing come before it."""

    def __init__(self, start: TrainSpec, budget: float, show: Listener) -> None:
        self._start, self._budget, self._show = start, budget, show
        self._began: float | None = None

    @property
    def spent(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    @property
    def remaining(self) -> float:
        return self._budget - self.spent

    def run(self, changes: Changes, limit: float | None, to_beat: float | None = None) -> Trial:
        """For at most `limit` seconds, and only while it may yet beat that rate."""
        before, blocks = self.spent, list[Event]()
        least_seconds = (self._start.max_time or 1.5) / 3

        def listen(event: Event) -> None:
            if event["event"] == "start" and self._began is None:
                self._began = time.monotonic()
            if event["event"] == "block" and to_beat:
                blocks.append(event)
                if rate := hopeless_rate(blocks, to_beat, least_seconds):
                    raise _HopelessError(rate)

        self.tell(f"{'Measuring' if limit is None else 'Trying'} {title_of(changes)}")
        timeout = min(filter(None, (limit, self._start.timeout)), default=None)
        aside: Changes = {"repeats": 1, "timeout": timeout, "upload": None}
        try:
            spec = dataclasses.replace(self._start, **changes, **aside)
            result = _only(run_spec(spec, None, listen))
        except _HopelessError as behind:
            return Trial(changes, "dropped", self.spent - before, behind.rate)
        except UsageError as error:
            if not changes:
                raise
            return Trial(changes, "refused", self.spent - before, error=str(error))
        rate = result.value("throughput") if result.status == "ok" else None
        return Trial(changes, result.status, self.spent - before, rate, result.error, result)

    def run_for_the_store(self, changes: Changes, repeats: int, store: Store) -> Result:
        self.tell(f"Measuring {title_of(changes)}")
        spec = dataclasses.replace(self._start, **changes, repeats=repeats)
        return _only(run_spec(spec, store, lambda _: None))

    def tell(self, text: str) -> None:
        self._show(Progress(text))


def _only(results: list[Result]) -> Result:
    if results[0].status == "interrupted":
        raise KeyboardInterrupt
    return results[0]
