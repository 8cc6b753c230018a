"""One run of the user's own code in this process, with an observer that monitors it."""

import contextlib
import functools
import io
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from trainmark.agent import boot
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import (
    INTERRUPTION,
    Done,
    Event,
    Facts,
    Failure,
    Note,
    ProcessEnded,
    ProcessStarted,
    Work,
    decode,
)
from trainmark.core.reporter import Reporter
from trainmark.core.result import Result, Software, Source
from trainmark.core.source import code_digest
from trainmark.machine import linux
from trainmark.monitors.base import Monitor, Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Sampler
from trainmark.runner.recorder import Recorder
from trainmark.spec.plan import Plan
from trainmark.spec.watch import BlockSpec
from trainmark.store import Store
from trainmark.timing.step_timer import StepTimer
from trainmark.worker import exit_status


class UserCodeRun:
    def __init__(
        self, spec: BlockSpec, store: Store, monitors: Sequence[Monitor], wait: Callable[[], object]
    ) -> None:
        """`monitors` are objects of this process, which the observer cannot reach."""
        self.pid, self._recorder = os.getpid(), Recorder(spec, Plan.for_spec(spec), store)
        self.folder = store.path / self._recorder.id
        self._report = report = Reporter(self._record)
        if not spec.no_monitors:
            linux.reset_peak_memory()
        try:
            self._observer = _Observer(spec)
        except BaseException:
            self._recorder.discard()
            raise
        self._sampler = Sampler(monitors, Target(Tree(self.pid), os.environ), spec.monitor_rate)
        self._sampler.start()
        report.emit(Facts(software=Software(python=platform.python_version()), source=_script()))
        report.emit(Work(spec.unit))
        report.emit(ProcessStarted())
        self.step_timer = StepTimer(report, spec.warmup, wait)

    def _record(self, event: Event) -> None:
        if os.getpid() == self.pid:  # a fork's steps are not this run's
            self._recorder.record(event)

    def finish(self, error: BaseException | None) -> Result:
        failure = _failure(error)
        try:
            self.step_timer.finish()
        except Exception as late:  # a GPU's errors surface when it is waited for
            failure = failure or _failure(late)
        self._report.emit(ProcessEnded())
        for event in self._observer.finish():
            self._record(event)
        self._sampler.finish(self._report)
        self._report.emit(failure or Done())
        return self._recorder.finish()


def _failure(error: BaseException | None) -> Failure | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        return INTERRUPTION
    with contextlib.redirect_stderr(io.StringIO()):  # the traceback is the caller's to show
        return exit_status.of_exception(error)


@functools.cache
def _script() -> Source | None:
    """Once, since what runs is what was there when the script began."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    is_users = file and "site-packages" not in file
    return Source(script=code_digest([Path(file)])) if file and is_users else None


class _Observer:
    """Our end of `agent/observer.py`."""

    def __init__(self, spec: BlockSpec) -> None:
        """Returns once the monitors run."""
        self._events: list[Event] = []
        request = {"options": spec.to_options(), "pid": os.getpid(), "pauses": pauses.create()}
        self._process = subprocess.Popen(
            [sys.executable, boot.__file__, "observer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            pass_fds=[pauses.create()],
            start_new_session=True,  # so that Ctrl-C and Ctrl-Z spare it
        )
        try:
            self._send(json.dumps(request))
            self._read_events()
            if self._events and isinstance(last := self._events[-1], Failure):
                raise UsageError(last.message)
        except BaseException:
            self._close()
            raise

    def finish(self) -> list[Event]:
        try:
            self._send("stop")
            self._read_events()
            self._process.wait()
        finally:
            self._close()
        if code := self._process.returncode:
            text = f"The monitors' process ended with status {code}, and their series are lost."
            self._events.append(Note(text))
        return self._events

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _read_events(self) -> None:
        """Until it says that the monitors run, or ends."""
        assert self._process.stdout
        while (line := self._process.stdout.readline()).endswith("\n"):
            if isinstance(event := decode(json.loads(line)), ProcessStarted):
                return
            self._events += filter(None, [event])

    def _close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        pauses.record(False)
