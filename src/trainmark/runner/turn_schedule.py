"""Whose turn is next, how long it is, and when all sides have measured enough."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from trainmark.core.turns import Turn, TurnEnded

# Beside a neighbour, the sides go on until this share of the usual time was undisturbed,
_UNDISTURBED_SHARE = 0.4
_LONGEST_EXTENSION = 3  # or for this many times the usual time.
_FEWEST_TURNS = 3  # undisturbed ones of each side, for a rate of their own
_SHARE_OF_ELAPSED = 0.02  # turns grow in a long run, which bounds their number


class TakenTurn(NamedTuple):
    side: int
    since: float  # in the side's timed seconds
    seconds: float
    work: float
    was_disturbed: bool  # other processes or the hypervisor took its cores


class Schedule:
    """The side that is behind in timed seconds runs until it is half a turn ahead.

    So the order is ABBA in half turns, which cancels a steady drift, and a stall or a long step is
    made up for at once.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._states: dict[int, TurnEnded | None] = dict.fromkeys(range(count))  # of the living
        self._taken: list[TakenTurn] = []
        self._levelled: set[int] = set()
        self._usual_seconds = self._warmup = 0.0
        self._is_over = False

    @property
    def has_sides(self) -> bool:
        return bool(self._states)

    def add(self, side: int, state: TurnEnded, was_disturbed: bool) -> None:
        if before := self._states[side]:
            seconds, work = state.seconds - before.seconds, state.work - before.work
            self._taken.append(TakenTurn(side, before.seconds, seconds, work, was_disturbed))
        self._states[side] = state

    def remove(self, side: int) -> None:
        del self._states[side]

    def next_turn(self) -> tuple[int, Turn]:
        """A side's start-up is a turn too, and so is its end."""
        waiting = {side: state for side, state in self._states.items() if state}
        if unstarted := self._states.keys() - waiting.keys():
            return min(unstarted), Turn(0)
        if not self._is_over:
            # Sides that left out different stretches of time would not have met the same noise.
            self._warmup = max(state.warmup for state in waiting.values())
            if found := self._measuring_turn(waiting):
                return found
            self._is_over = True
        return min(waiting), Turn(0, self._warmup)

    def _measuring_turn(self, waiting: dict[int, TurnEnded]) -> tuple[int, Turn] | None:
        times = {side: each.seconds for side, each in waiting.items() if self._time_left(each) > 0}
        if not times:
            return None
        side, most = min(times, key=times.__getitem__), max(s.seconds for s in waiting.values())
        length = max(_SHARE_OF_ELAPSED * most, *(each.shortest_turn for each in waiting.values()))
        left = self._time_left(waiting[side])
        if not (self._levelled or self._has_enough({each: waiting[each] for each in times})):
            others = [times[each] for each in times if each != side] or [times[side] + length / 2]
            return side, Turn(min(statistics.fmean(others) - times[side] + length / 2, left))
        if side in self._levelled or most - times[side] < length / 8:
            return None
        self._levelled.add(side)
        return side, Turn(min(most - times[side], length, left))

    def _time_left(self, state: TurnEnded) -> float:
        return (state.max_time or math.inf) + self._warmup - state.seconds

    def _has_enough(self, waiting: dict[int, TurnEnded]) -> bool:
        if not all(state.has_enough for state in waiting.values()):
            return False
        reached = min(state.seconds for state in waiting.values())
        self._usual_seconds = usual = self._usual_seconds or reached - self._warmup
        least = min(sum(t.seconds for t in own) for own in self._undisturbed(waiting))
        is_at_limit = reached - self._warmup >= _LONGEST_EXTENSION * usual
        return least >= _UNDISTURBED_SHARE * usual or is_at_limit

    def _undisturbed(self, sides: Iterable[int]) -> list[list[TakenTurn]]:
        kept = [t for t in self._taken if t.since + t.seconds / 2 >= self._warmup]
        return [[t for t in kept if t.side == side and not t.was_disturbed] for side in sides]

    def undisturbed_rates(self) -> list[float] | None:
        """Each side's, if some turns were disturbed and enough were not.

        Turns are chosen by what other processes did, never by their speed: a stall is real cost.
        """
        sides = self._undisturbed(range(self._count))
        if not any(t.was_disturbed for t in self._taken) or min(map(len, sides)) < _FEWEST_TURNS:
            return None
        return [sum(t.work for t in own) / sum(t.seconds for t in own) for own in sides]
