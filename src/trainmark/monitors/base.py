"""What a monitor is."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from trainmark.monitors.process_tree import Tree


class Channel(NamedTuple):
    """A `level` is stored as read. The other kinds are read as running totals and stored as
    rates; a `count` moves too coarsely for the rate of a single sample to mean anything."""

    unit: str = ""  # of what is stored
    kind: Literal["level", "rate", "count"] = "level"


class Spike(NamedTuple):
    """A level, and the highest that it has been since the last sample."""

    value: float
    peak: float


class Unknown(NamedTuple):
    reason: str


Value = float | Spike | Unknown | None


class UnavailableError(Exception):
    """This machine has no such thing to monitor. That is recorded, but is no failure."""


@dataclass
class Target:
    """What is monitored."""

    tree: Tree
    environment: Mapping[str, str]
    gpus: list[str] | None = None  # UUIDs, as workers name them; None if nobody will
    partners: int = 0  # other runs that take turns with it on those


class Monitor:
    """Subclass this and write `sample`. An exception ends the monitor, never the run."""

    name: str = ""  # default: the class's
    channels: ClassVar[Mapping[str, Channel]] = {}  # `device/x` is a channel `x`
    shortest_period: float = 0.0  # in seconds
    may_block: ClassVar[bool] = True  # and so gets a thread of its own

    def start(self, target: Target) -> None:
        self.target = target

    def sample(self) -> Mapping[str, Value]:
        raise NotImplementedError

    def stop(self) -> Iterable[str] | None:
        """Release what `start` acquired. Returns notes for the Result."""
        return None
