"""One run of a watched program: its output is passed on, and read for its figures."""

import contextlib
import dataclasses
import math
import os
import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from trainmark.agent.request import RunRequest
from trainmark.core.events import (
    Block,
    Done,
    Event,
    Facts,
    Failure,
    Listener,
    Measurement,
    Note,
    Output,
    Paused,
    of_type,
)
from trainmark.core.result import Metric
from trainmark.interop.logs import LogReader
from trainmark.interop.logs.ranks import launched_ranks
from trainmark.launchers import launch
from trainmark.spec.plan import Plan
from trainmark.spec.watch import WatchSpec

PostProcess = Callable[[str], Mapping[str, float | Metric | None]]

_LONGEST_HELD = 2**16
_PAUSE_TOLERANCE = 0.05


def check_pattern(pattern: str | None) -> None:
    LogReader(pattern)


def run_watched(
    spec: WatchSpec,
    plan: Plan,
    repeat: int,
    listener: Listener,
    stop: threading.Event | None,
    post_process: PostProcess | None = None,
) -> None:
    reader = _OutputReader(spec, keeps_text=post_process is not None)

    def listen(event: Event) -> None:
        reader.on_event(event)
        listener(event)

    def report(events: list[Event]) -> None:
        for event in events:
            listener(dataclasses.replace(event, repeat=repeat, from_log=True))

    try:
        with _lending_input(is_local=not plan.hosts) as lent:
            more = {"standard_input": lent, "runs_user_program": True}
            launch(RunRequest.create(spec, plan, repeat, **more), listen, stop)
    finally:
        report(found := reader.finish())
    if post_process and reader.ended_well:
        report(own := list(_post_processed(post_process(reader.text))))
        found += [each for each in of_type(Measurement, own) if each.name == "throughput"]
    if not found:
        report([Note("No throughput was recognised in the output.")])


@contextlib.contextmanager
def _lending_input(is_local: bool) -> Iterator[int | None]:
    """Our standard input under another number, since the agent's own is its connection."""
    if not is_local or sys.__stdin__ is None:
        yield None
        return
    descriptor = os.dup(sys.__stdin__.fileno())
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class _OutputReader:
    def __init__(self, spec: WatchSpec, keeps_text: bool) -> None:
        self.ended_well = False
        self._pattern, self._pauses = spec.pattern, 0
        self._reader = LogReader(spec.pattern, launched_ranks(spec.command))
        self._unfinished: dict[str, bytes] = defaultdict(bytes)
        self._kept = bytearray() if keeps_text else None

    @property
    def text(self) -> str:
        return (self._kept or b"").decode("utf-8", "replace")

    def on_event(self, event: Event) -> None:
        self.ended_well |= isinstance(event, Done)
        self._pauses += isinstance(event, Paused)
        if not isinstance(event, Output):
            return
        if self._kept is not None:
            self._kept += event.data
        # Whole lines only, or one stream could land in the middle of the other's number.
        text = self._unfinished[event.stream] + event.data
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        cut = len(text) if len(text) - cut > _LONGEST_HELD else cut
        self._reader.feed(text[:cut])
        self._unfinished[event.stream] = text[cut:]

    def finish(self) -> list[Event]:
        # A program that was stopped may have been in the middle of a number.
        for text in filter(None, self._unfinished.values() if self.ended_well else ()):
            self._reader.feed(text + b"\n")
        # How it ended, and on what machine, is the agent's to say.
        events = [
            dataclasses.replace(event, machine=None) if isinstance(event, Facts) else event
            for event in self._reader.finish()
            if not isinstance(event, Done)
        ]
        if self._pattern and not events:
            return [Failure("incomplete", "Nothing in the program's output matched --pattern.")]
        return without_pauses(events, self._pauses)


def without_pauses(events: list[Event], count: int) -> list[Event]:
    """A program's own clock runs on during a pause, so drop what `count` pauses touched.

    Output may be buffered, so the order of arrival cannot tell which window held a pause. It is
    the slowest; and if the others then disagree, as running averages would, there is no rate.
    """
    timed = [each for each in of_type(Block, events) if each.phase != "warmup" and each.work]
    stated = [each for each in of_type(Measurement, events) if _is_timing(each)]
    if not (count and (timed or stated)):
        return events
    kept = sorted(timed, key=_pace)[:-count]
    if kept:
        mean = sum(each.seconds for each in kept) / sum(each.work for each in kept)
        kept = kept if mean <= statistics.median(map(_pace, kept)) * (1 + _PAUSE_TOLERANCE) else []
    dropped = set(map(id, [*timed, *stated])) - set(map(id, kept))
    text = (
        f"The program's clock ran on while it was paused, so its {count} slowest window(s) and "
        "its own totals are left out."
        if kept
        else "There is no rate: the program's clock ran on while it was paused."
    )
    return [*(event for event in events if id(event) not in dropped), Note(text)]


def _pace(block: Block) -> float:
    return block.seconds / block.work


def _is_timing(metric: Measurement) -> bool:
    is_timed = metric.unit in ("s", "ms", "us") or metric.unit.endswith("/s")
    return metric.value is not None and is_timed


def _post_processed(metrics: Mapping[str, float | Metric | None] | None) -> Iterator[Event]:
    if not metrics:
        yield Failure("incomplete", "post_process found no metrics in the log.")
    for key, given in (metrics or {}).items():
        name = key.lower()
        usual = Metric(None, "samples/s", "higher") if name == "throughput" else Metric(None, "")
        metric = given if isinstance(given, Metric) else dataclasses.replace(usual, value=given)
        value = math.nan if metric.value is None else float(metric.value)
        if not math.isfinite(value) or (name == "throughput" and value <= 0):
            yield Failure("incomplete", f"post_process gave {metric.value} for {key}.")
        else:
            yield Measurement(name, value, metric.unit, metric.better)
