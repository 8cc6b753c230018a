"""Pauses and ends the agent's work: when the launcher says so or goes, or when time runs out."""

import contextlib
import json
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from trainmark.agent import processes, protocol
from trainmark.agent.request import RunRequest
from trainmark.core import heartbeats, pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, Failure
from trainmark.core.heartbeats import HeartbeatMonitor
from trainmark.core.reporter import Reporter
from trainmark.spec.base import Spec
from trainmark.spec.watch import GRACE_SECONDS

_POLL_SECONDS = 0.25
_NOTICE_SECONDS = 0.5  # what ends sooner needs no word on waiting for it
_EXIT_REPORT_SECONDS = 10.0
_GONE = "gone"  # the launcher's input has ended
_SIGNALS = {protocol.INTERRUPT: signal.SIGINT, protocol.TERMINATE: signal.SIGTERM}


@dataclass(frozen=True)
class GracefulStop:
    """How to end work that has something to save. Any other is killed at once."""

    ask: Callable[[signal.Signals], None]
    awaited: str | None  # what to tell the user that we wait for
    seconds_without_launcher: float  # how long it gets once the launcher has gone


class Watchdog:
    def __init__(
        self, spec: Spec, request: RunRequest, channel: protocol.Channel, report: Reporter
    ) -> None:
        self.failure: Failure | None = None
        self.graceful: GracefulStop | None = None
        self.pause: Callable[[bool], None] = processes.TreePause()
        self.running = threading.Event()  # that is, not paused
        self.may_kill = True
        self._spec, self._channel, self._report = spec, channel, report
        self._grace: float = getattr(spec, "grace_period", GRACE_SECONDS)
        self._instance_ends = time.monotonic() + (request.seconds_left or math.inf)
        is_local = not (request.plan.hosts or request.in_container)
        self._launcher = psutil.Process(os.getppid()) if is_local else None
        self._has_worker = self._pause_requested = self._launcher_lost = False
        self._started = pauses.clock()
        self.progress = HeartbeatMonitor()
        self._heard_at = time.monotonic()  # not `pauses.clock`, which stops between turns too
        self._is_waiting, self._pausing = False, threading.Lock()
        self._kill_at, self._paused_before = math.inf, 0.0
        self._reports: list[threading.Timer] = []
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.running.set()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # as Slurm sends to us all
            signal.signal(number, lambda *_: self._commands.put(protocol.TERMINATE))
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def watch_worker(self) -> None:
        self._started = pauses.clock()
        self.progress.heard()
        self._has_worker = True

    def forget_worker(self) -> None:
        self._has_worker = False

    def set_waiting(self, is_waiting: bool) -> None:
        """Pause the work for another side's turn, or end that. Ctrl-Z may come on top."""
        with self._pausing:
            self._is_waiting = is_waiting and not self.failure
            if self.running.is_set():
                self.pause(self._is_waiting)

    def next_answer(self) -> Any:
        """The launcher's, since we alone read its lines."""
        if (answer := self._answers.get()) is None:
            self.failure = self.failure or INTERRUPTION
            raise UsageError(self.failure.message)
        return answer

    def report_later(self, report: Callable[[], None], delay: float = 0) -> None:
        """On a thread, since writing waits for the launcher's reader, which we must never do."""
        timer = threading.Timer(delay, report)
        timer.daemon = True
        timer.start()
        if not delay:
            self._reports.append(timer)

    def flush_reports(self) -> None:
        for thread in self._reports:
            thread.join()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                line = protocol.read_line()
                self._heard_at = time.monotonic()
                if line in protocol.COMMANDS:
                    self._commands.put(line)
                elif line:
                    self._answers.put(json.loads(line))
        self._commands.put(_GONE)

    def _watch(self) -> None:
        while pauses.clock() < self._kill_at:
            with contextlib.suppress(queue.Empty):
                self._handle_command(self._commands.get(timeout=_POLL_SECONDS))
            self._follow_pause()
            self._check_limits()
        self._answers.put(None)
        if self.may_kill and (graceful := self.graceful) and graceful.awaited:
            self.report_later(
                lambda: self._report.note(f"Killed while waiting for {graceful.awaited}.")
            )
        deadline = time.monotonic() + _EXIT_REPORT_SECONDS
        while True:  # the main thread may be about to start another process
            if self.may_kill:
                processes.kill_descendants()
            with contextlib.suppress(queue.Empty):
                self._launcher_lost |= self._commands.get(timeout=_POLL_SECONDS) == _GONE
            if self._launcher_lost and time.monotonic() > deadline:
                os._exit(1)

    def _handle_command(self, command: str) -> None:
        self._pause_requested = command == protocol.PAUSE
        if command in _SIGNALS:
            self._stop(INTERRUPTION, _SIGNALS[command], math.inf)
        elif command == protocol.KILL:
            self._stop(INTERRUPTION, signal.SIGTERM, 0)
        elif command == _GONE:
            self._on_launcher_lost(INTERRUPTION)

    def _on_launcher_lost(self, failure: Failure) -> None:
        self._launcher_lost = self._channel.may_drop = True
        self._answers.put(None)
        seconds = self.graceful.seconds_without_launcher if self.graceful else 0
        self._stop(failure, signal.SIGTERM, seconds)

    def _follow_pause(self) -> None:
        paused = not self._launcher_lost and (self._pause_requested or self._launcher_is_stopped())
        if paused and self.running.is_set():
            with self._pausing:
                self.running.clear()
                self._paused_before = pauses.total()
                self.pause(True)
                pauses.record(True)
        elif not paused:
            self._resume()

    def _resume(self) -> None:
        if self.running.is_set():
            return
        with self._pausing:
            self._heard_at = time.monotonic()
            if not self._is_waiting:
                pauses.record(False)
                if self._has_worker:
                    seconds = pauses.total() - self._paused_before
                    self.report_later(lambda: self._report.pause(seconds))
                self.pause(False)
            self.running.set()

    def _launcher_is_stopped(self) -> bool:
        """It cannot say so after SIGSTOP, or where it runs on a thread that gets no signals."""
        with contextlib.suppress(psutil.Error):
            return bool(self._launcher and self._launcher.status() == psutil.STATUS_STOPPED)
        return False

    def _check_limits(self) -> None:
        now, spec = pauses.clock(), self._spec
        is_silent = time.monotonic() - self._heard_at > heartbeats.LIMIT_SECONDS
        if is_silent and self.running.is_set() and not self._launcher_lost:
            silence = f"The launcher was silent for {heartbeats.LIMIT_SECONDS:g} s."
            self._on_launcher_lost(Failure("incomplete", silence))
        if not self._has_worker or self._kill_at < math.inf:
            return
        if spec.stall_limit and self.progress.silent(spec.stall_limit):
            self._time_out(f"The worker hung: no progress for {spec.stall_timeout:g} s.", 0)
        elif time.monotonic() > self._instance_ends:
            advice = "Raise --ec2-minutes."
            self._time_out(f"The instance was about to reach its time limit. {advice}", self._grace)
        elif not self.failure and spec.timeout and now - self._started > spec.timeout:
            self._time_out(f"The run took longer than --timeout, {spec.timeout:g} s.", self._grace)

    def _time_out(self, cause: str, seconds: float) -> None:
        self._stop(Failure("timeout", cause), signal.SIGTERM, seconds)
        if self._spec.stall_limit and not (self.graceful and seconds):
            processes.signal_each(processes.descendants(), signal.SIGUSR1)  # it prints its stack
            time.sleep(0.3)

    def _stop(self, failure: Failure, number: signal.Signals, seconds: float) -> None:
        """Only the first call sends a signal. A later one can shorten the wait."""
        is_first, self.failure = not self.failure, self.failure or failure
        graceful = self.graceful
        self._kill_at = min(self._kill_at, pauses.clock() + (seconds if graceful else 0))
        if is_first and graceful and seconds and self.may_kill:
            graceful.ask(number)
            if graceful.awaited:
                limit = "" if seconds == math.inf else f" up to {seconds:g} s"
                again = "Ctrl-C again" if seconds == math.inf else "Ctrl-C twice"
                text = f"{failure.message} Waiting{limit} for {graceful.awaited}; {again} kills it."

                def notice() -> None:
                    if self.graceful is graceful:
                        self._report.progress(text)

                self.report_later(notice, _NOTICE_SECONDS)
        if self._is_waiting:
            self.set_waiting(False)
        self._resume()
