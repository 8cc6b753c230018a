"""How a worker, an agent or a monitored block sends its events."""

import dataclasses
import threading
import time
from typing import IO

from trainmark.core import pauses
from trainmark.core.events import (
    Alive,
    Event,
    Listener,
    Measurement,
    Note,
    Paused,
    Progress,
    encode,
)
from trainmark.core.result import Direction


class EventWriter:
    """A Listener that writes whole lines to a stream, from any thread."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._lock = stream, threading.Lock()

    def __call__(self, event: Event) -> None:
        self.write_line(encode(event))

    def write_line(self, line: str) -> None:
        with self._lock:
            self._stream.write(line)
            self._stream.flush()


class Reporter:
    """Stamps events with their time, phase and origin, and passes them on."""

    def __init__(self, listener: Listener, repeat: int = 0, rank: int | None = 0) -> None:
        self.phase = "startup"
        self._listener, self._repeat, self._rank = listener, repeat, rank

    def emit(self, event: Event) -> None:
        if self._rank and not event.from_every_rank:
            event = Alive()
        now, phase = event.time or time.time() - pauses.total(), event.phase or self.phase
        stamped = dataclasses.replace(
            event, time=now, phase=phase, rank=self._rank, repeat=self._repeat
        )
        self._listener(stamped)

    def progress(self, text: str, done: int | None = None, total: int | None = None) -> None:
        self.emit(Progress(text, done, total))

    def note(self, text: str) -> None:
        self.emit(Note(text))

    def metric(
        self, name: str, value: float | None, unit: str, better: Direction | None = None
    ) -> None:
        self.emit(Measurement(name, value, unit, better))

    def pause(self, seconds: float) -> None:
        self.emit(Paused(seconds))
        self.note(f"Paused for {seconds:,.1f} s, which is not timed.")
