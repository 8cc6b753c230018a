"""One run of the user's own code in this process, from its first event to its stored Result."""

import contextlib
import functools
import io
import json
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainmark.analysis.diagnosis import diagnosed
from trainmark.core.events import INTERRUPTION, Failure, Reporter
from trainmark.core.result import Result
from trainmark.core.source import code_digest
from trainmark.core.specs.watch import BlockSpec
from trainmark.host import endings, linux
from trainmark.launch.observer import Observer
from trainmark.machine.monitors.base import Monitor, Target
from trainmark.machine.monitors.sampler import Sampler
from trainmark.machine.monitors.tree import Tree
from trainmark.results.build import build_result
from trainmark.results.store import RunFolder, Store
from trainmark.workflows.stepper import Stepper


class _Recorder(io.StringIO):
    """A Reporter's channel that leads straight to the store."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder, self._pid = folder, os.getpid()

    def write(self, line: Any) -> int:
        if os.getpid() == self._pid:  # a fork's steps are not this run's
            self._folder.record(json.loads(line))
        return len(line)


class OwnCodeRun:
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
        self.stepper = Stepper(self._report, spec.warmup, wait)

    def finish(self, error: BaseException | None) -> Result:
        failure = _failure(error)
        try:
            self.stepper.finish()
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
        return endings.of_exception(error)


@functools.cache
def _script_digest() -> str | None:
    """Once, since what runs is what was there when the script began."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return code_digest([Path(file)]) if file and "site-packages" not in file else None
