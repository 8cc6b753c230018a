"""Events: the JSON lines that workers and agents report, and that a Result is built from.

Each has `event`, `time` (seconds since 1970, less any pauses), `rank`, `repeat` and `phase`.
By `event`:

    start       the agent is starting the worker
    facts       any of a Result's sections, such as `spec`, `machine` or `data`, to be merged
    work        the `unit` of work, and any `multiples` of the rate or `shares` of a peak to report
    shares      the `factors` that turn the rate into shares of a peak; the last such event counts
    ranks       the `ranks` of a job, and where each runs
    alive       all that a rank other than 0 says, short of a failure
    progress    `text`, with `done` and `total` where known; a `lasting` one stays on screen
    block       `steps`, `work`, `seconds`, `step_ns` for each step, and what its check saw
    steps       on request, one host's own losses and times for a block, and its `first` step
    estimate    the meter's `rate` and `margin` so far, for display
    stop        `reason`, and the `warmup_steps` that the loop settled on
    evaluation  `step`, `epoch`, `top_1`, `top_5`, `examples`, `seconds`
    comparison  a `step`'s `loss`, and its relative `errors` against the reference framework
    metric      `name`, `value`, `unit`, `better`, and any `interval`
    note        `text`
    log         `text` that the worker printed
    failure     `status` and `message`; the status `refused` means bad options or input
    done        the worker reached its end
    output      base64 `data` that a watched program wrote to a `stream`
    trace       base64 `data` of a --trace on its way to the launcher; an empty one ends it
    phase       the end of a user's phase: its `name` and `seconds`
    pause       the work goes on after a pause of so many `seconds`
    can_save    for the agent alone: this rank ends in order, and its `pid` saves on SIGTERM
    ended       the worker, program or monitored block is over
    series      a `monitor`'s points: their `start` and `end` times, and its `channels`
    exit        the kernel's `peak_memory` and `cpu_time` for the tree; a program's exit `status`

Events read from a watched program's output have `from_log`, and their times mean nothing.
"""

import json
import math
import threading
import time
from typing import IO, Any

from trainmark.core import pauses

Event = dict[str, Any]
Failure = tuple[str, str]  # a status, and its cause

REFUSED = "refused"
INTERRUPTION: Failure = "interrupted", "The run was interrupted."
UNFINISHED = "The run has not ended, or its command was killed."


def encode(event: Event) -> str:
    try:
        return json.dumps(event, allow_nan=False, separators=(",", ":")) + "\n"
    except ValueError:
        return encode(finite_or_null(event))


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN or infinity, and unknown is null."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Reporter:
    """Writes events to a channel, from any thread."""

    def __init__(self, channel: IO[str], repeat: int = 0, rank: int | None = 0) -> None:
        self.phase = "startup"
        self._channel = channel
        self._source = {"rank": rank, "repeat": repeat}
        self._lock = threading.Lock()

    def emit(self, event: str, **fields: Any) -> None:
        if self._source["rank"] and event not in ("failure", "steps", "can_save"):
            event, fields = "alive", {}  # rank 0 speaks for the job
        now = time.time() - pauses.total()
        header = {"event": event, "time": now, **self._source, "phase": self.phase}
        self.forward(encode(header | fields))

    def forward(self, line: str) -> None:
        with self._lock:
            self._channel.write(line)
            self._channel.flush()

    def progress(self, text: str, done: int | None = None, total: int | None = None) -> None:
        self.emit("progress", text=text, done=done, total=total)

    def note(self, text: str) -> None:
        self.emit("note", text=text)

    def pause(self, seconds: float) -> None:
        self.emit("pause", seconds=seconds)
        self.note(f"Paused for {seconds:,.1f} s, which is not timed.")

    def metric(self, name: str, value: float | None, unit: str, better: str | None = None) -> None:
        self.emit("metric", name=name, value=value, unit=unit, better=better)
