"""Live progress on standard error: one moving line on a terminal, a few plain ones elsewhere."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from trainmark.core.events import Event
from trainmark.report.text import console, number, printable
from trainmark.timing.meter import COMPILE, WARMUP

PLAIN_LINE_SECONDS = 10.0


class Status:
    """What is going on, as a stage that seldom changes and details that often do."""

    def __init__(self, repeats: int) -> None:
        self.stage, self.details = "Starting", ""
        self._repeats, self._steps, self._unit, self._estimate = repeats, 0, "", ""
        self._last_step: int | None = None

    def hear(self, event: Event) -> None:
        process = f"Process {event['repeat'] + 1} of {self._repeats}: " if self._repeats > 1 else ""
        match event["event"]:
            case "work":
                self._steps, self._unit, self._estimate = 0, event["unit"], ""
            case "progress":
                self.stage = process + printable(event["text"])
                self.details = f"{event['done'] / event['total']:.0%}" if event["total"] else ""
            case "estimate":
                margin = "" if event["margin"] is None else f" ±{event['margin']:.1%}"
                self._estimate = f", {number(event['rate'])} {self._unit}/s{margin}"
                self._last_step = event["last_step"]
            case "block" if "step_ns" in event:
                self._steps += event["steps"]
                warming = event["phase"] in (COMPILE, WARMUP)
                self.stage = process + ("Warming up" if warming else "Measuring")
                total = f" of {self._last_step:,}" if self._last_step else ""
                loss = f", loss {number(event['losses'][-1])}" if "losses" in event else ""
                self.details = f"step {self._steps:,}{total}{self._estimate}{loss}"

    def __str__(self) -> str:
        return f"{self.stage}: {self.details}" if self.details else self.stage


@contextlib.contextmanager
def showing_progress(repeats: int = 1, quiet: bool = False) -> Iterator[Callable[[Event], None]]:
    """Yield a listener for events. Those of --each name their `host`, which gets its own line."""
    out = console(errors=True)
    statuses: dict[str, Status] = defaultdict(lambda: Status(repeats))
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Each redraw takes CPU time from the benchmark, so there are few.
    live = Progress(*columns, console=out, transient=True, refresh_per_second=2)
    starting = live.add_task("Starting", total=None)
    tasks: dict[str, TaskID] = {}
    shown: dict[str, float] = {}

    def show(event: Event) -> None:
        if quiet:
            return
        host = f"{event['host']}: " if "host" in event else ""
        status = statuses[host]
        status.hear(event)
        if event["event"] == "evaluation":
            out.print(
                f"{host}Step {event['step']:,}: "
                f"top-1 {event['top_1']:.2%}, top-5 {event['top_5']:.2%}"
            )
        elif event.get("lasting"):
            out.print(f"{host}{status}")
        elif out.is_terminal:
            if host not in tasks:
                tasks[host] = live.add_task("", total=None) if tasks else starting
            live.update(tasks[host], description=f"{host}{status}")
        elif time.monotonic() >= shown.get(host + status.stage, 0):
            shown[host + status.stage] = time.monotonic() + PLAIN_LINE_SECONDS
            out.print(f"{host}{status}")

    with live if out.is_terminal and not quiet else contextlib.nullcontext():
        yield show
