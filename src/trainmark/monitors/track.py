"""One monitor at work: its samples become a series, and its failure a note."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from trainmark.core import pauses
from trainmark.monitors.base import (
    Channel,
    Monitor,
    Spike,
    Target,
    UnavailableError,
    Unknown,
    Value,
)
from trainmark.monitors.series import Cell, Point, Series


class Track:
    def __init__(self, monitor: Monitor, period: float) -> None:
        self.monitor, self.name = monitor, monitor.name or type(monitor).__name__
        self.period = max(period, monitor.shortest_period)
        self.notes: list[str] = []
        self.missing_because: str | None = None
        self._series = Series()
        self._epoch = time.time() - time.perf_counter()  # a step of the wall clock bends no rate
        self._last: float | None = None
        self._totals: dict[str, tuple[float, float]] = {}  # when each was read, and its value
        self._unknown: dict[str, str] = {}
        self._paused = pauses.total()

    def start(self, target: Target) -> None:
        with self._guard():
            self.monitor.start(target)

    def is_due(self, tolerance: float) -> bool:
        return self._last is None or pauses.clock() - self._last >= self.period - tolerance

    def sample(self) -> None:
        if self.missing_because or pauses.is_on():
            return
        with self._guard():
            now, values = pauses.clock(), self.monitor.sample()
            if (paused := pauses.total()) - self._paused > 1e-6:
                self._paused = paused
                self._totals.clear()  # energy, traffic and others' CPU time went on counting
            self.add(now, values)

    def stop(self) -> None:
        if not self.missing_because:
            with self._guard():
                self.notes += map(str, self.monitor.stop() or ())

    def fail(self, cause: str) -> None:
        self.missing_because = cause
        self.notes.append(f"The {self.name} monitor failed, and its series ends early: {cause}")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self.missing_because = str(error)
        except (Exception, SystemExit) as error:
            self.fail(f"{type(error).__name__}: {error}")

    def add(self, now: float, values: Mapping[str, Value]) -> None:
        # The first sample closes no interval, but its levels must not be lost.
        start = now - 1e-3 if self._last is None else self._last
        cells = {
            str(name): cell
            for name, value in values.items()
            if (cell := self._cell(str(name), value, start, now))
        }
        if cells:
            self._series.add(Point(self._epoch + start, self._epoch + now, cells))
        self._last = now

    def _cell(self, name: str, value: Value, start: float, now: float) -> Cell | None:
        if isinstance(value, Spike):
            return Cell(value.value, value.peak, value.value, now - start)
        if isinstance(value, Unknown) or value is None or not math.isfinite(value):
            reason = value.reason if isinstance(value, Unknown) else "The monitor gave no number."
            self._unknown.setdefault(name, reason)
            return None
        value, kind = float(value), self._channel(name).kind
        if kind == "level":
            return Cell(value, value, value, now - start)
        if name not in self._totals:
            self._totals[name] = now, value
            return None
        since, before = self._totals[name]
        self._totals[name] = now, max(value, before)
        rate = max(0.0, value - before) / (now - since)
        # Over the short interval that ends a run, a counter's own steps would look like a peak.
        own = rate if kind == "rate" and now - since >= self.period / 2 else None
        return Cell(rate, own, own, now - since)

    def _channel(self, name: str) -> Channel:
        return self.monitor.channels.get(name.rpartition("/")[2], Channel())

    def to_event(self) -> dict[str, Any]:
        data = self._series.to_data()
        for name, why in dict(self._unknown).items():
            data["channels"].setdefault(name, {"missing_because": why})
        for name, channel in data["channels"].items():
            channel |= self._channel(name)._asdict()
        reason = self.missing_because
        if not data["channels"]:
            reason = reason or "The run ended before a sample."
        return {"monitor": self.name, "missing_because": reason, **data}
