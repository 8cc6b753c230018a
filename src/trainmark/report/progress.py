"""Live progress on standard error: one moving line on a terminal, a few plain ones elsewhere."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from rich import progress as rich_progress

from trainmark.core.events import Block, Evaluation, Event, Listener, Progress, RateEstimate, Work
from trainmark.report.text import console, number, printable
from trainmark.timing.meter import COMPILE, WARMUP

PLAIN_LINE_SECONDS = 10.0


class ProgressLine:
    """What is going on, as a stage that seldom changes and details that often do."""

    def __init__(self, repeats: int) -> None:
        self.stage, self.details = "Starting", ""
        self._repeats, self._steps, self._unit, self._estimate = repeats, 0, "", ""
        self._last_step: int | None = None

    def update(self, event: Event) -> None:
        process = f"Process {event.repeat + 1} of {self._repeats}: " if self._repeats > 1 else ""
        match event:
            case Work():
                self._steps, self._unit, self._estimate = 0, event.unit, ""
            case Progress():
                self.stage = process + printable(event.text)
                self.details = f"{(event.done or 0) / event.total:.0%}" if event.total else ""
            case RateEstimate():
                margin = "" if event.margin is None else f" ±{event.margin:.1%}"
                self._estimate = f", {number(event.rate)} {self._unit}/s{margin}"
                self._last_step = event.last_step
            case Block() if event.step_ns is not None:
                self._steps += event.steps
                warming = event.phase in (COMPILE, WARMUP)
                self.stage = process + ("Warming up" if warming else "Measuring")
                total = f" of {self._last_step:,}" if self._last_step else ""
                loss = f", loss {number(event.losses[-1])}" if event.losses else ""
                self.details = f"step {self._steps:,}{total}{self._estimate}{loss}"

    def __str__(self) -> str:
        return f"{self.stage}: {self.details}" if self.details else self.stage


def _evaluation_text(event: Evaluation) -> str:
    step = "" if event.step is None else f"Step {event.step:,}: "
    if event.top_1 is None:
        return f"{step}held-out loss {number(event.loss)}, perplexity {number(event.perplexity)}"
    top_5 = "" if event.top_5 is None else f", top-5 {event.top_5:.2%}"
    return f"{step}top-1 {event.top_1:.2%}{top_5}"


@contextlib.contextmanager
def show_progress(repeats: int = 1, quiet: bool = False) -> Iterator[Listener]:
    """Yield a listener for events. Those of --each name their `host`, which gets its own line."""
    out = console(errors=True)
    lines: dict[str, ProgressLine] = defaultdict(lambda: ProgressLine(repeats))
    live = rich_progress.Progress(
        rich_progress.SpinnerColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.TimeElapsedColumn(),
        console=out,
        transient=True,
        refresh_per_second=2,  # each redraw takes CPU time from the benchmark
    )
    first_task = live.add_task("Starting", total=None)
    tasks: dict[str, rich_progress.TaskID] = {}
    next_print: dict[str, float] = {}  # by host and stage

    def on_event(event: Event) -> None:
        if quiet:
            return
        host = f"{event.host}: " if event.host else ""
        line = lines[host]
        line.update(event)
        if isinstance(event, Evaluation):
            out.print(host + _evaluation_text(event))
        elif isinstance(event, Progress) and event.lasting:
            out.print(f"{host}{line}")
        elif out.is_terminal:
            if host not in tasks:
                tasks[host] = live.add_task("", total=None) if tasks else first_task
            live.update(tasks[host], description=f"{host}{line}")
        elif time.monotonic() >= next_print.get(host + line.stage, 0):
            next_print[host + line.stage] = time.monotonic() + PLAIN_LINE_SECONDS
            out.print(f"{host}{line}")

    with live if out.is_terminal and not quiet else contextlib.nullcontext():
        yield on_event
