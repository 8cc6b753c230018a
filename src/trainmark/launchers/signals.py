"""Ctrl-C, SIGTERM and Ctrl-Z while agents run. They are in other sessions, so we pass these on."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from trainmark.core.heartbeats import Hold

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 0.25  # `uv run`, `timeout` and the like pass on a signal that we also got ourselves
_SENDING_SECONDS = 2.0
_SHOW_CURSOR = b"\x1b[?25h"


class Signals:
    def __init__(self) -> None:
        self.first: int | None = None  # the signal that asked us to end
        self.must_kill = False  # after a second Ctrl-C
        self.on_pause: list[Callable[[Hold], None]] = []
        self._first_at = 0.0
        self._is_catching = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal that would end us takes effect after the block. A script's own handlers stay."""
        if self._is_catching or threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = dict.fromkeys(_ENDING, self._end) | {signal.SIGTSTP: self._pause}
        self._is_catching = True
        try:
            with contextlib.ExitStack() as restoring:
                for number, handler in handlers.items():
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        restoring.callback(signal.signal, number, signal.signal(number, handler))
                yield
        finally:
            caught, self.first, self.must_kill, self._is_catching = self.first, None, False, False
            if caught:
                signal.raise_signal(caught)

    def _end(self, number: int, _: object) -> None:
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _ECHO_SECONDS:
            self.must_kill = True

    def _pause(self, number: int, _: object) -> None:
        over = threading.Event()
        try:
            signal.signal(number, signal.SIG_IGN)
            asked = [(send, Hold(over)) for send in list(self.on_pause)]
            for send, pause in asked:
                send(pause)
            deadline = time.monotonic() + _SENDING_SECONDS
            for _, pause in asked:
                pause.started.wait(deadline - time.monotonic())
            if os.isatty(2):  # which the progress line hides
                os.write(2, _SHOW_CURSOR)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # it returns when we are continued
        finally:
            signal.signal(number, self._pause)
            over.set()


SIGNALS = Signals()
