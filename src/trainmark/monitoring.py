"""`trainmark.monitor`: the monitors and the meter, around the user's own code."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.monitors.base import Monitor
from trainmark.report.notebook import render_table
from trainmark.report.summary import print_summary
from trainmark.report.text import console
from trainmark.runner.user_code import UserCodeRun
from trainmark.spec.watch import BlockSpec
from trainmark.store import Store
from trainmark.timing.step_timer import StepTimer, wait_for_devices

F = TypeVar("F", bound=Callable[..., Any])

Result.render_html = render_table


class MonitoredRun:
    """A context manager and a decorator. Each use stores a Result; `result` is the latest."""

    def __init__(
        self,
        spec: BlockSpec,
        store: Store,
        monitors: list[Monitor | type[Monitor]],
        wait: Callable[[], object],
        quiet: bool,
    ) -> None:
        self.result: Result | None = None
        self.folder: Path | None = None
        self._spec, self._store, self._monitors = spec, store, monitors
        self._wait, self._quiet = wait, quiet
        self._running: UserCodeRun | None = None
        self._command = contextlib.ExitStack()
        self._depth = 0  # a function that calls itself is one run

    def step(self, samples: float = 1) -> None:
        """Call after each step, with the work that it did."""
        if not 0 < samples < math.inf:
            raise UsageError(f"A step's samples must be a number above 0, not {samples!r}.")
        self._step_timer().step(samples if isinstance(samples, int) else float(samples))

    def phase(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Begin a phase, which lasts until the next, or to the end of a `with` block.

        Steps and time count towards the rate in `train`, and outside phases until it is marked.
        """
        step_timer, on_exit = self._step_timer(), contextlib.ExitStack()
        on_exit.callback(step_timer.enter, step_timer.phase)
        step_timer.enter(str(name))
        return on_exit

    def _step_timer(self) -> StepTimer:
        if self._running is None:
            raise UsageError("Call step() and phase() inside the monitored block or function.")
        return self._running.step_timer

    def __enter__(self) -> "MonitoredRun":
        if not self._depth:
            self.result = None
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._store.script_command())
                monitors = [each() if isinstance(each, type) else each for each in self._monitors]
                self._running = UserCodeRun(self._spec, self._store, monitors, self._wait)
                self._command = stack.pop_all()
            self.folder = self._running.folder
        self._depth += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._depth -= 1
        if self._depth or self._running is None or self._running.pid != os.getpid():
            return
        running, self._running = self._running, None
        with self._command:
            self.result = running.finish(error)
        if not self._quiet:
            print_summary(console(errors=True), self.result, running.folder)

    def __call__(self, function: F) -> F:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        # These two kinds of function return before their work begins.
        async def call_coroutine(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return await function(*arguments, **keywords)

        def call_generator(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return (yield from function(*arguments, **keywords))

        wrapper = call_generator if inspect.isgeneratorfunction(function) else call
        wrapper = call_coroutine if inspect.iscoroutinefunction(function) else wrapper
        return cast(F, functools.wraps(function)(wrapper))


def monitor(
    name: str = "unnamed",
    *,
    unit: str = "samples",
    warmup: int | None = None,
    wait: Callable[[], object] = wait_for_devices,
    monitors: Iterable[Monitor | type[Monitor]] = (),
    monitor_rate: float | None = None,
    no_monitors: bool = False,
    label: Mapping[str, object] | None = None,
    results: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> MonitoredRun:
    """Monitor a block or a function, and store its Result in `results`.

    `warmup` is a number of steps, and is detected by default. `wait` returns once the device has
    done all that was queued. `monitors` are added to the built-in ones.
    """
    if callable(name):
        raise UsageError('As a decorator, it takes a name: @trainmark.monitor("name").')
    own = list(monitors)
    for each in own:
        if not issubclass(each if isinstance(each, type) else type(each), Monitor):
            raise UsageError(f"{each!r} is not a trainmark.Monitor.")
    options = {"name": name, "unit": unit, "warmup": warmup, "no_monitors": no_monitors}
    given = options | {"monitor_rate": monitor_rate, "label": label}
    spec = BlockSpec.from_options({key: v for key, v in given.items() if v is not None})
    return MonitoredRun(spec, Store(results), own, wait, quiet)
