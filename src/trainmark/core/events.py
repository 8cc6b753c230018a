"""Events: what workers, agents and the runner report, and all that a Result is made from.

Each travels, and is stored, as one line of JSON, with its `kind` under the key `event`.
"""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from trainmark.core.result import (
    Control,
    DataInfo,
    Direction,
    Machine,
    ModelInfo,
    Operator,
    Options,
    Peak,
    RankInfo,
    Settings,
    Software,
    Source,
    Status,
    SuiteInfo,
)
from trainmark.core.serialization import from_json, to_json

E = TypeVar("E", bound="Event")

EVENT_TYPES: dict[str, type["Event"]] = {}


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: ClassVar[str]
    is_stored: ClassVar[bool] = True  # in events.jsonl
    from_every_rank: ClassVar[bool] = False  # otherwise rank 0 speaks for the job

    time: float = 0.0  # seconds since 1970, less any pauses
    rank: int | None = None
    repeat: int = 0
    phase: str = ""
    host: str | None = None  # where several run at once
    from_log: bool = False  # read from a program's output, so its time means nothing

    def __init_subclass__(cls) -> None:
        EVENT_TYPES[cls.kind] = cls


# What the runner adds.


@dataclass(frozen=True, kw_only=True)
class RunCreated(Event):
    """A run's first event."""

    kind = "run"
    id: str
    started: str
    benchmark: str
    requested: Options
    labels: dict[str, str] = field(default_factory=dict)
    invocation: str | None = None
    suite: SuiteInfo | None = None


@dataclass(frozen=True)
class Price(Event):
    kind = "price"
    per_hour: float  # of all the run's machines


@dataclass(frozen=True)
class ControlRun(Event):
    kind = "control"
    control: Control


@dataclass(frozen=True)
class TurnStarted(Event):
    """The blocks up to the next such event are this turn's."""

    kind = "turn"
    group: str  # the same for the runs that took turns with each other
    began: float  # seconds since 1970 on the launcher's clock, which all of them share


# What any process says.


@dataclass(frozen=True, kw_only=True)
class Facts(Event):
    """Merged into the Result's sections of these names."""

    kind = "facts"
    spec: Options | None = None  # what a log says of its run
    machine: Machine | None = None
    software: Software | None = None
    settings: Settings | None = None
    data: DataInfo | None = None
    model: ModelInfo | None = None
    source: Source | None = None
    benchmark: str | None = None  # of a log
    loss_unit: str | None = None


@dataclass(frozen=True)
class Progress(Event):
    kind, is_stored = "progress", False
    text: str
    done: int | None = None
    total: int | None = None
    lasting: bool = False  # it stays on the screen


@dataclass(frozen=True)
class Note(Event):
    kind = "note"
    text: str


@dataclass(frozen=True)
class Failure(Event):
    """The status `refused` means bad options or input."""

    kind, from_every_rank = "failure", True
    status: Status | Literal["refused"]
    message: str


@dataclass(frozen=True)
class Done(Event):
    """The worker or the program reached its end."""

    kind = "done"


INTERRUPTION = Failure("interrupted", "The run was interrupted.")


# What a worker says.


@dataclass(frozen=True)
class Resolved(Event):
    """Sent once: what the worker chose for the options that were left open."""

    kind = "resolved"
    options: Options


@dataclass(frozen=True)
class Work(Event):
    """Set-up is over."""

    kind = "work"
    unit: str  # what a step counts
    multiples: dict[str, float] = field(default_factory=dict)  # metrics that are the rate times
    epoch: float | None = None  # where training resumes


@dataclass(frozen=True)
class Shares(Event):
    """The factors that turn the rate into shares of a peak. The last such event counts."""

    kind = "shares"
    factors: dict[str, float | None]


@dataclass(frozen=True)
class PeakUsed(Event):
    kind = "peak"
    peak: Peak


@dataclass(frozen=True)
class Ranks(Event):
    kind = "ranks"
    ranks: list[RankInfo]


@dataclass(frozen=True)
class Alive(Event):
    """All that a rank other than 0 says, short of a failure."""

    kind, is_stored = "alive", False


@dataclass(frozen=True, kw_only=True)
class Block(Event):
    """Steps that were timed together, and what the check after them found."""

    kind = "block"
    steps: int
    work: float
    seconds: float
    step_ns: list[int] | None = None  # each step's time; None where the steps are no training
    losses: list[float | None] | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    skipped: int | None = None  # steps whose fp16 gradients overflowed
    hits: list[int] | None = None  # correct predictions: top-1 and top-5
    input_wait: float | None = None  # these three are in seconds
    copy: float | None = None
    loader_cpu: float | None = None
    rank_seconds: list[float] | None = None
    communication: list[float] | None = None  # each rank's seconds of waiting for the others


@dataclass(frozen=True, kw_only=True)
class RateEstimate(Event):
    """So far, for display."""

    kind, is_stored = "estimate", False
    rate: float
    margin: float | None
    last_step: int | None


@dataclass(frozen=True)
class Stopped(Event):
    """The timing loop is over."""

    kind = "stop"
    reason: str
    warmup_steps: int | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Event):
    kind = "evaluation"
    step: int | float | None
    epoch: float | None
    top_1: float | None = None
    top_5: float | None = None
    loss: float | None = None  # a language model's mean over `tokens`, in nats
    tokens: int | None = None
    examples: int
    seconds: float

    @property
    def perplexity(self) -> float | None:
        """None too where no float can hold it."""
        is_known = self.loss is not None and self.loss < math.log(sys.float_info.max)
        return math.exp(self.loss or 0.0) if is_known else None


@dataclass(frozen=True)
class Measurement(Event):
    """A metric that does not follow from the blocks."""

    kind = "metric"
    name: str
    value: float | None
    unit: str
    better: Direction | None = None
    interval: tuple[float, ...] | None = None  # low and high
    interval_kind: Literal["within_run", "between_runs"] | None = None  # by default, within_run


@dataclass(frozen=True)
class OperatorProfile(Event):
    kind = "operators"
    operators: list[Operator]


@dataclass(frozen=True, kw_only=True)
class LayerErrors(Event):
    """One step of `trainmark verify`: relative errors against the reference framework."""

    kind = "comparison"
    step: int
    loss: float
    errors: dict[str, float | None]


@dataclass(frozen=True)
class PhaseEnded(Event):
    """A phase that the user marked."""

    kind = "phase"
    name: str
    seconds: float


@dataclass(frozen=True)
class CanSave(Event):
    """For the agent alone: this rank ends in order, and that process saves on SIGTERM."""

    kind, from_every_rank = "can_save", True
    pid: int | None


# What an agent says.


@dataclass(frozen=True)
class ProcessStarted(Event):
    kind = "start"


@dataclass(frozen=True)
class ProcessEnded(Event):
    kind = "ended"


@dataclass(frozen=True, kw_only=True)
class ResourceUsage(Event):
    """The kernel's totals for the process tree."""

    kind = "exit"
    peak_memory: int | None
    cpu_time: float | None
    status: int | None = None  # a watched program's


@dataclass(frozen=True)
class Output(Event):
    """What a worker or a watched program printed. Bytes that are no UTF-8 are surrogates."""

    kind, is_stored = "output", False
    stream: Literal["stdout", "stderr", "worker"]
    text: str

    @property
    def data(self) -> bytes:
        return self.text.encode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class TraceChunk(Event):
    """Part of a --trace on its way from a host, in base64. An empty one ends it."""

    kind, is_stored = "trace", False
    data: str


@dataclass(frozen=True)
class Paused(Event):
    """The work goes on after a pause."""

    kind = "pause"
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ChannelSeries:
    unit: str
    kind: str
    missing_because: str | None = None
    mean: list[float | None] = field(default_factory=list)  # these three have one for each point
    peak: list[float | None] = field(default_factory=list)
    sample: list[float | None] = field(default_factory=list)
    integral: float = 0.0


@dataclass(frozen=True, kw_only=True)
class MonitorSeries(Event):
    kind = "series"
    monitor: str
    missing_because: str | None
    start: list[float]  # of each point
    end: list[float]
    channels: dict[str, ChannelSeries]


Listener = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    pass


def of_type(kind: type[E], events: Iterable[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def encode(event: Event) -> str:
    """Fields that are None by default are left out while they are."""
    fields = dataclasses.fields(event)
    values = ((f, getattr(event, f.name)) for f in fields)
    data = {"event": event.kind} | {f.name: v for f, v in values if v or f.default is not v}
    data |= {"rank": event.rank, "repeat": event.repeat}
    try:
        return json.dumps(data, allow_nan=False, separators=(",", ":"), default=vars) + "\n"
    except ValueError:
        return json.dumps(to_json(data), separators=(",", ":")) + "\n"


def decode(data: dict[str, Any]) -> Event | None:
    """None for a kind that this process does not know."""
    kind = EVENT_TYPES.get(data["event"])
    return from_json(kind, data) if kind else None
