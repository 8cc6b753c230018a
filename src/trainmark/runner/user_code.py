"""One run of the user's own code in this process, from its first event to its stored Result."""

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
from typing import Any

from trainmark.agent import boot
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, Event, Failure, Reporter
from trainmark.core.result import Result
from trainmark.core.source import code_digest
from trainmark.diagnosis import diagnosed
from trainmark.machine import linux
from trainmark.monitors.base import Monitor, Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Sampler
from trainmark.results.finalize import build_result
from trainmark.spec.watch import BlockSpec
from trainmark.store import RunFolder, Store
from trainmark.timing.step_timer import StepTimer
from trainmark.worker import exit_status


class Observer:
    def __init__(self, spec: BlockSpec) -> None:
        """Returns once the monitors run."""
        self._events: list[Event] = []
        order = {"options": spec.to_options(), "pid": os.getpid()}
        shared = pauses.create()
        self._process = subprocess.Popen(
            [sys.executable, boot.__file__, "observer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            pass_fds=[shared],
            start_new_session=True,  # so that Ctrl-C and Ctrl-Z spare it
        )
        try:
            self._say(json.dumps(order | {"pauses": shared}))
            self._hear(until="start")
            if self._events and self._events[-1]["event"] == "failure":
                raise UsageError(self._events[-1]["message"])
        except BaseException:
            self._close()
            raise

    def finish(self) -> list[Event]:
        try:
            self._say("stop")
            self._hear()
            self._process.wait()
        finally:
            self._close()
        if code := self._process.returncode:
            text = f"The monitors' process ended with status {code}, and their series are lost."
            self._events.append({"event": "note", "text": text, "repeat": 0})
        return [event for event in self._events if event["event"] != "start"]

    def _say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _hear(self, until: str | None = None) -> None:
        assert self._process.stdout
        while (line := self._process.stdout.readline()).endswith("\n"):
            self._events.append(json.loads(line))
            if self._events[-1]["event"] == until:
                return

    def _close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        pauses.record(False)


class _Recorder(io.StringIO):
    """A Reporter's channel that leads straight to the store."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder, self._pid = folder, os.getpid()

    def write(self, line: Any) -> int:
        if os.getpid() == self._pid:  # a fork's steps are not this run's
            self._folder.record(json.loads(line))
        return len(line)


class UserCodeRun:
    def __init__(
        self,
        spec: BlockSpec,
        store: Store,
        monitors: Sequence[Monitor],
        wait: Callable[[], object],
    ) -> None:
        """`monitors` are objects of this process, which the observer cannot reach."""
        self.pid, self.folder = os.getpid(), store.begin(spec)
        self._report = Reporter(_Recorder(self.folder))
        if not spec.no_monitors:
            linux.reset_peak_memory()
        try:
            self._observer = Observer(spec)
        except BaseException:
            self.folder.close()
            self.folder.discard()
            raise
        self._sampler = Sampler(monitors, Target(Tree(self.pid), os.environ), spec.monitor_rate)
        self._sampler.start()
        self._report.emit("facts", software={"python": platform.python_version()})
        if script := _script_digest():
            self._report.emit("facts", source={"script": script})
        self._report.emit("work", unit=spec.unit)
        self._report.emit("start")
        self.step_timer = StepTimer(self._report, spec.warmup, wait)

    def finish(self, error: BaseException | None) -> Result:
        failure = _failure(error)
        try:
            self.step_timer.finish()
        except Exception as late:  # a GPU's errors surface when it is waited for
            failure = failure or _failure(late)
        self._report.emit("ended")
        for event in self._observer.finish():
            self.folder.record(event)
        self._sampler.finish(self._report)
        if failure:
            self._report.emit("failure", status=failure[0], message=failure[1])
        else:
            self._report.emit("done")
        self.folder.close()
        result = diagnosed(build_result(self.folder.blank, self.folder.events), self.folder.events)
        self.folder.write(result)
        return result


def _failure(error: BaseException | None) -> Failure | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        return INTERRUPTION
    with contextlib.redirect_stderr(io.StringIO()):  # the traceback is the caller's to show
        return exit_status.of_exception(error)


@functools.cache
def _script_digest() -> str | None:
    """Once, since what runs is what was there when the script began."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return code_digest([Path(file)]) if file and "site-packages" not in file else None
