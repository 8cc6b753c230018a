"""Sampling the monitors on threads, into series of bounded size however long the run."""

import contextlib
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.core import pauses
from trainmark.core.events import ChannelSeries, MonitorSeries
from trainmark.core.reporter import Reporter
from trainmark.monitors.base import (
    Channel,
    Monitor,
    Spike,
    Target,
    UnavailableError,
    Unknown,
    Value,
)

MAX_POINTS = 1024

# A thread whose samples cost more CPU time than this takes fewer of them, in proportion.
_SAMPLE_BUDGET_SECONDS = 0.0007
_HUNG_SECONDS, _MARK_SECONDS = 2.0, 0.25
_LATE_SECONDS = 20.0  # more, for those that cannot block but may be late on a busy machine


# For a sampling thread: an event to set once it has marked a wait, or None to finish.
Inbox = queue.SimpleQueue[threading.Event | None]


class Cell(NamedTuple):
    """One channel during one point."""

    mean: float
    peak: float | None
    sample: float | None  # one real sample, drawn fairly: a percentile of means would be too low
    seconds: float


class Point(NamedTuple):
    start: float
    end: float
    cells: dict[str, Cell]


class Series:
    """When it is full, neighbouring points merge, and later ones take twice as many samples."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._samples_per_point = 1
        self._room = 0  # for samples in the last point
        self._random = random.Random(0)

    def add(self, point: Point) -> None:
        points = self.points
        if self._room:
            points[-1] = self._merge(points[-1], point)
            self._room -= 1
            return
        if len(points) == MAX_POINTS:
            self.points = list(map(self._merge, points[::2], points[1::2]))
            self._samples_per_point *= 2
        self.points.append(point)
        self._room = self._samples_per_point - 1

    def _merge(self, first: Point, second: Point) -> Point:
        cells = first.cells | second.cells
        for name in first.cells.keys() & second.cells.keys():
            a, b = first.cells[name], second.cells[name]
            seconds = a.seconds + b.seconds
            mean = (a.mean * a.seconds + b.mean * b.seconds) / seconds
            peak = max((each for each in (a.peak, b.peak) if each is not None), default=None)
            drawn = a if self._random.random() * seconds < a.seconds else b
            cells[name] = Cell(mean, peak, drawn.sample, seconds)
        return Point(first.start, second.end, cells)


def _channel_series(channel: Channel, cells: list[Cell | None]) -> ChannelSeries:
    return ChannelSeries(
        unit=channel.unit,
        kind=channel.kind,
        mean=[_rounded(cell.mean) if cell else None for cell in cells],
        peak=[_rounded(cell.peak) if cell else None for cell in cells],
        sample=[_rounded(cell.sample) if cell else None for cell in cells],
        integral=sum(cell.mean * cell.seconds for cell in cells if cell),
    )


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    return round(value) if abs(value) >= 1e4 or value == int(value) else float(f"{value:.5g}")


def _number(value: Value) -> float:
    return math.nan if value is None or isinstance(value, Spike | Unknown) else float(value)


class Track:
    """One running monitor: its samples become a series, and its failure a note."""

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
        self._pauses = pauses.count()
        self._before_wait: Mapping[str, Value] | None = None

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
            if (count := pauses.count()) > self._pauses:
                self._pauses = count
                self._totals.clear()  # energy, traffic and others' CPU time went on counting
            self.add(now, values)

    def mark_wait(self) -> None:
        """At both ends of a wait for a turn: what the counters gain in between is left out."""
        if self.missing_because or not self._totals:
            return
        with self._guard():
            before, values = self._before_wait, self.monitor.sample()
            self._before_wait = values if before is None else None
            if before is None:
                return
            self._pauses += 1
            for name, (since, total) in self._totals.copy().items():
                if math.isfinite(gain := _number(values.get(name)) - _number(before.get(name))):
                    self._totals[name] = since, total + gain
                else:
                    del self._totals[name]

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
            reason = (
                value.reason
                if isinstance(value, Unknown)
                else "The monitor returned no finite value."
            )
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

    def to_event(self) -> MonitorSeries:
        # Copies, since a hung monitor's thread may still add to these.
        points, unknown = list(self._series.points), dict(self._unknown)
        channels = {
            name: _channel_series(self._channel(name), [point.cells.get(name) for point in points])
            for name in dict.fromkeys(name for point in points for name in point.cells)
        }
        for name, why in unknown.items():
            unit, kind = self._channel(name)
            channels.setdefault(name, ChannelSeries(unit=unit, kind=kind, missing_because=why))
        reason = self.missing_because
        if not channels:
            reason = reason or "The run ended before the first sample."
        return MonitorSeries(
            monitor=self.name,
            missing_because=reason,
            start=[round(point.start, 4) for point in points],
            end=[round(point.end, 4) for point in points],
            channels=channels,
        )


class Sampler:
    """Monitors that only read the kernel's files share a thread; any other could hang it."""

    def __init__(self, monitors: Sequence[Monitor], target: Target, rate: float) -> None:
        self._target, self._period = target, 1 / rate
        self._tracks = [Track(monitor, self._period) for monitor in monitors]
        self._threads: dict[threading.Thread, list[Track]] = {}
        self._inboxes: dict[threading.Thread, Inbox] = {}

    def start(self) -> None:
        """Returns once the counters have their starting values."""
        shared = [track for track in self._tracks if not track.monitor.may_block]
        own = [[track] for track in self._tracks if track.monitor.may_block]
        waits = []
        for group in filter(None, [shared, *own]):
            waits.append(threading.Event())
            inbox = Inbox()
            thread = threading.Thread(target=self._run, args=(group, waits[-1], inbox), daemon=True)
            self._threads[thread], self._inboxes[thread] = group, inbox
            thread.start()
        _wait_for_all(waits, _HUNG_SECONDS)

    def mark_wait(self) -> None:
        """Call it as a wait for a turn begins, and as it ends. The threads sleep in between."""
        asked = [(box, threading.Event()) for each, box in self._inboxes.items() if each.is_alive()]
        for inbox, done in asked:
            inbox.put(done)
        _wait_for_all([done for _, done in asked], _MARK_SECONDS)

    def finish(self, report: Reporter) -> None:
        """Take a last sample, and report every series."""
        for inbox in self._inboxes.values():
            inbox.put(None)
        deadline = time.monotonic() + _HUNG_SECONDS
        for thread, group in self._threads.items():
            timeout = 0.0 if group[0].monitor.may_block else _LATE_SECONDS
            thread.join(deadline + timeout - time.monotonic())
            for track in group if thread.is_alive() else ():
                track.fail("It did not answer.")
        for track in self._tracks:
            report.emit(track.to_event())
            for note in track.notes:
                report.note(note)

    def _run(self, group: list[Track], ready: threading.Event, inbox: Inbox) -> None:
        for track in group:
            track.start(self._target)
        self._sample(group)
        ready.set()
        due, usual_cost, spent = time.monotonic(), 0.0, time.thread_time()
        while not all(track.missing_because for track in group):
            stretch = max(1.0, usual_cost / _SAMPLE_BUDGET_SECONDS)
            due = max(due + self._period * stretch, time.monotonic() + self._period / 2)
            if (waited := self._sleep(group, inbox, due)) is None:
                self._sample(group)
                break
            due += waited
            self._sample([track for track in group if track.is_due(self._period / 2)])
            cost = time.thread_time() - spent
            spent += cost
            # One expensive sample, such as a reading of PSS, must not open a gap in the series.
            usual_cost += 0.1 * (min(cost, 4 * stretch * _SAMPLE_BUDGET_SECONDS) - usual_cost)
        for track in group:
            track.stop()

    def _sleep(self, group: list[Track], inbox: Inbox, due: float) -> float | None:
        """The seconds by which waits for a turn put off the sample; None at the end of the run."""
        waited = 0.0
        while True:
            try:
                done = inbox.get(timeout=max(0.0, due + waited - time.monotonic()))
            except queue.Empty:
                return waited
            since = time.monotonic()
            for is_over in (False, True):
                if (done := inbox.get() if is_over else done) is None:
                    return None
                self._sample(group, Track.mark_wait)
                done.set()
            waited += time.monotonic() - since

    def _sample(self, tracks: list[Track], read: Callable[[Track], None] = Track.sample) -> None:
        if tracks and not tracks[0].monitor.may_block:
            with contextlib.suppress(FileNotFoundError):  # without /proc, each monitor says so
                self._target.tree.refresh()
        for track in tracks:
            read(track)


def _wait_for_all(events: list[threading.Event], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(deadline - time.monotonic())
