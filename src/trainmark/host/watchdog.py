"""Ends the agent's whole process tree when the launcher goes, or when time runs out."""

import contextlib
import os
import queue
import signal
import threading
import time
from typing import Any

import psutil

from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, Failure
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host.wire import read_answer

_POLL_SECONDS = 0.25
_TIDYING_SECONDS = 1.5
_LAST_WORDS_SECONDS = 10.0


class Watchdog:
    def __init__(self, spec: Spec) -> None:
        self.verdict: tuple[str, str] | None = None  # a status, and its cause
        self._spec = spec
        self._worker: int | None = None
        self._child_tidies = False
        self._started = self.last_progress = time.monotonic()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._parting: Failure = INTERRUPTION
        self._input_ended = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def watch_worker(self, pid: int) -> None:
        self._started = self.last_progress = time.monotonic()
        self._worker = pid

    def allow_tidying(self) -> None:
        """Our child sees for itself that the launcher has gone, and has last words."""
        self._child_tidies = True

    def forget_worker(self) -> None:
        self._worker = None

    def next_answer(self) -> Any:
        """The launcher's, since we alone read its lines."""
        if (answer := self._answers.get()) is None:
            self.verdict = self._parting
            raise UsageError(self._parting[1])
        return answer

    def _listen(self) -> None:
        try:
            while True:
                self._answers.put(read_answer())
        except TimeoutError as silence:
            self._parting = "incomplete", str(silence)
        except (EOFError, OSError):
            pass
        self._answers.put(None)
        self._input_ended.set()

    def _watch(self) -> None:
        while not (verdict := self._judge()):
            self._input_ended.wait(_POLL_SECONDS)
        self.verdict = verdict
        if self._worker and isinstance(self._spec, WatchSpec):
            # What a terminal or `timeout` would have sent, so that the program can tidy up.
            _signal_descendants(signal.SIGINT if verdict[0] == "interrupted" else signal.SIGTERM)
            time.sleep(_TIDYING_SECONDS)
        elif self._worker and verdict[0] == "timeout":
            _signal_descendants(signal.SIGUSR1)  # a worker prints its stack
            time.sleep(0.3)
        elif self._child_tidies:
            time.sleep(_TIDYING_SECONDS)
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while True:  # the main thread may be about to start another process
            kill_descendants()
            if self._input_ended.is_set() and time.monotonic() > deadline:
                os._exit(1)  # on a cut link it would wait to write for as long as TCP tries
            time.sleep(_POLL_SECONDS)

    def _judge(self) -> tuple[str, str] | None:
        now, spec = time.monotonic(), self._spec
        if self._input_ended.is_set():
            return self._parting
        if self._worker and spec.timeout and now - self._started > spec.timeout:
            return "timeout", f"The run took longer than --timeout, {spec.timeout:g} s."
        reports_progress = self._worker and not isinstance(spec, WatchSpec)
        if reports_progress and now - self.last_progress > spec.stall_timeout:
            return "timeout", f"The worker hung: no progress for {spec.stall_timeout:g} s."
        return None


def _signal_descendants(number: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.send_signal(number)


def kill_descendants() -> None:
    """Until none lives, since one may fork while we kill another."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        living = False
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                living |= child.status() != psutil.STATUS_ZOMBIE
                child.kill()
        if not living:
            return
        time.sleep(0.01)
