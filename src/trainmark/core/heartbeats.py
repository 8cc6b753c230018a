"""Heartbeats: how one end of a link shows that it lives, and how the other notices silence."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from trainmark.core import pauses

INTERVAL_SECONDS, LIMIT_SECONDS = 5.0, 30.0


@dataclass(frozen=True)
class Hold:
    """Asks a LineSender to send nothing from when it has set `started` until `over` is set."""

    over: threading.Event
    started: threading.Event = field(default_factory=threading.Event)


class LineSender:
    """Writes lines to a pipe from a thread of its own, and a blank one when it has been idle."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._queue: queue.SimpleQueue[str | Hold | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_loop, daemon=True).start()

    def send(self, line: str | Hold) -> None:
        self._queue.put(line)

    def close(self) -> None:
        """After what has been sent so far."""
        self._queue.put(None)

    def _write_loop(self) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError), self._pipe as pipe:
            while (line := self._next()) is not None:
                if isinstance(line, Hold):
                    line.started.set()
                    line.over.wait()
                else:
                    pipe.write(os.fsencode(line + "\n"))
                    pipe.flush()

    def _next(self) -> str | Hold | None:
        try:
            return self._queue.get(timeout=INTERVAL_SECONDS)
        except queue.Empty:
            return ""


class HeartbeatMonitor:
    """When each of some numbered peers was last heard. Pauses do not count as silence."""

    def __init__(self, peers: Iterable[int] = (0,)) -> None:
        self.last_heard = dict.fromkeys(peers, pauses.clock())

    def heard(self, peer: int = 0) -> None:
        self.last_heard[peer] = pauses.clock()

    def silent(self, seconds: float) -> list[int]:
        now = pauses.clock()
        return [peer for peer, at in self.last_heard.copy().items() if now - at > seconds]
