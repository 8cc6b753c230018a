"""The threads that sample the monitors."""

import contextlib
import threading
import time
from collections.abc import Sequence

from trainmark.core.events import Reporter
from trainmark.monitors.base import Monitor, Target
from trainmark.monitors.track import Track

# A thread whose samples cost more CPU time than this takes fewer of them, in proportion.
_AFFORDABLE_SECONDS = 0.0007
_HUNG_SECONDS = 2.0
_LATE_SECONDS = 20.0  # more, for those that cannot block but may be late on a busy machine


class Sampler:
    """Monitors that only read the kernel's files share a thread; any other could hang it."""

    def __init__(self, monitors: Sequence[Monitor], target: Target, rate: float) -> None:
        self._target, self._period = target, 1 / rate
        self._tracks = [Track(monitor, self._period) for monitor in monitors]
        self._stopping = threading.Event()
        self._threads: dict[threading.Thread, list[Track]] = {}

    def start(self) -> None:
        """Returns once the counters have their starting values."""
        shared = [track for track in self._tracks if not track.monitor.may_block]
        own = [[track] for track in self._tracks if track.monitor.may_block]
        waits = []
        for group in filter(None, [shared, *own]):
            waits.append(threading.Event())
            thread = threading.Thread(target=self._run, args=(group, waits[-1]), daemon=True)
            self._threads[thread] = group
            thread.start()
        deadline = time.monotonic() + _HUNG_SECONDS
        for ready in waits:
            ready.wait(deadline - time.monotonic())

    def finish(self, report: Reporter) -> None:
        """Take a last sample, and report every series."""
        self._stopping.set()
        deadline = time.monotonic() + _HUNG_SECONDS
        for thread, group in self._threads.items():
            timeout = 0.0 if group[0].monitor.may_block else _LATE_SECONDS
            thread.join(deadline + timeout - time.monotonic())
            for track in group if thread.is_alive() else ():
                track.fail("It did not answer.")
        for track in self._tracks:
            report.emit("series", **track.to_event())
            for note in track.notes:
                report.note(note)

    def _run(self, group: list[Track], ready: threading.Event) -> None:
        for track in group:
            track.start(self._target)
        self._sample(group)
        ready.set()
        due, usual_cost, spent = time.monotonic(), 0.0, time.thread_time()
        while not all(track.missing_because for track in group):
            stretch = max(1.0, usual_cost / _AFFORDABLE_SECONDS)
            due = max(due + self._period * stretch, time.monotonic() + self._period / 2)
            if self._stopping.wait(due - time.monotonic()):
                self._sample(group)
                break
            self._sample([track for track in group if track.is_due(self._period / 2)])
            cost = time.thread_time() - spent
            spent += cost
            # One dear sample, such as a reading of PSS, must not open a gap in the series.
            usual_cost += 0.1 * (min(cost, 4 * stretch * _AFFORDABLE_SECONDS) - usual_cost)
        for track in group:
            track.stop()

    def _sample(self, tracks: list[Track]) -> None:
        if tracks and not tracks[0].monitor.may_block:
            with contextlib.suppress(FileNotFoundError):  # without /proc, each monitor says so
                self._target.tree.refresh()
        for track in tracks:
            track.sample()
