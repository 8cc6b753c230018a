"""A measured process's part in taking turns: it says that its turn is over, and waits for the next.

Its agent stops it in between, so the wait is one of `pauses`.
"""

import os
import struct
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.core.events import Event, Listener

MESSAGE = struct.Struct("dd")  # of one size, so that several ranks can read one pipe

_descriptor: int | None = None


@dataclass(frozen=True, kw_only=True)
class TurnEnded(Event):
    """For the agent alone: this rank waits for its next turn."""

    kind, from_every_rank = "turn_ended", True
    work: float
    seconds: float  # both timed so far
    warmup: float  # how many of those seconds were a slow start
    shortest_turn: float  # in seconds, that would not bias its rate
    has_enough: bool
    max_time: float | None


class Turn(NamedTuple):
    seconds: float  # to measure for; 0 ends the measurement
    warmup: float = 0.0  # at the end: the first seconds, which every side leaves out


def attach(descriptor: int | None) -> None:
    global _descriptor
    _descriptor = descriptor


def is_on() -> bool:
    return _descriptor is not None


def wait(emit: Listener, state: TurnEnded) -> Turn:
    """Every rank calls it, with no work left in its device's queue."""
    assert _descriptor is not None
    emit(state)
    return Turn(*MESSAGE.unpack(os.read(_descriptor, MESSAGE.size)))
