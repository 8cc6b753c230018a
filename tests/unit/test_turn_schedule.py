"""Turns on a made-up clock, through the real loop, rule and schedule."""

import math
import queue
import random
import threading
from types import SimpleNamespace

import pytest

from trainmark.core.events import Done
from trainmark.core.reporter import Reporter
from trainmark.results.process import Process
from trainmark.runner.turn_schedule import Schedule
from trainmark.timing import loop
from trainmark.timing import turns as timing_turns
from trainmark.timing.clocks import NoClock
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.timing.stopping import LoopOptions

USUAL = LoopOptions(min_time=3, max_time=30)


class Machine:
    """A side is `seconds(step, steps_in_this_turn)`. `load(now)` slows every step."""

    def __init__(self, monkeypatch, sides, load=lambda now: 1, options=USUAL, is_seen=False):
        self.now, self.order, self.schedule = 0.0, [], Schedule(len(sides))
        self._load, self._is_seen, self._own = load, is_seen, threading.local()
        self._grants, self._passed = [queue.SimpleQueue() for _ in sides], queue.SimpleQueue()
        self.events = [[] for _ in sides]
        monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(loop, "pauses", SimpleNamespace(between=lambda *_: 0))
        monkeypatch.setattr(loop, "turns", SimpleNamespace(is_on=lambda: True))
        monkeypatch.setattr(timing_turns.turns, "wait", self._wait)
        for side, seconds in enumerate(sides):
            threading.Thread(target=self._run, args=(side, seconds, options), daemon=True).start()
        while self.schedule.has_sides:
            side, turn = self.schedule.next_turn()
            self.order.append((side, turn.seconds))
            self._grants[side].put(turn)
            self._passed.get(timeout=60)
        self.sides = list(map(Process, self.events))
        self.rates = self.schedule.undisturbed_rates() or [s.reading.rate for s in self.sides]

    def _run(self, side, seconds, options):
        own = self._own
        own.side, own.steps, own.in_turn, own.was_disturbed = side, 0, 0, False

        def step():
            own.was_disturbed |= self._is_seen and self._load(self.now) > 1
            self.now += seconds(own.steps, own.in_turn) * self._load(self.now)
            own.steps, own.in_turn = own.steps + 1, own.in_turn + 1

        self._grants[side].get()
        work = Workload(step=step, wait=lambda: None, check=Check, work_per_step=1, clock=NoClock())
        run_loop(work, options, Reporter(self.events[side].append))
        self.events[side].append(Done())
        self.schedule.remove(side)
        self._passed.put(None)

    def _wait(self, emit, state):
        own = self._own
        self.schedule.add(own.side, state, own.was_disturbed)
        own.in_turn, own.was_disturbed = 0, False
        self._passed.put(None)
        return self._grants[own.side].get()


def steady(seconds):
    return lambda *_: seconds


@pytest.mark.parametrize("seed", range(8))
def test_sides_get_the_same_time_and_a_drift_cancels(monkeypatch, seed):
    rng = random.Random(seed)
    steps = [10 ** rng.uniform(-3, -1.2) for _ in range(rng.choice([2, 2, 4]))]
    machine = Machine(monkeypatch, list(map(steady, steps)), lambda now: 1 + 0.03 * now)
    speeds = [rate * step for rate, step in zip(machine.rates, steps, strict=True)]
    assert max(speeds) / min(speeds) < 1.01
    seconds = [side.reading.seconds for side in machine.sides]
    assert 3 <= min(seconds) <= max(seconds) < min(seconds) + 0.15
    assert max(length for _, length in machine.order) < 0.4
    assert {side.stop for side in machine.sides} == {"turns"}


def test_a_cold_start_of_each_turn_and_prefetched_batches_do_not_count(monkeypatch):
    def cold(step, in_turn):
        return 0.002 if in_turn > 1 else 0.012

    def prefetched(step, in_turn):
        return 0.005 if in_turn > 1 else 0.0001

    assert Machine(monkeypatch, [cold, prefetched]).rates == pytest.approx([500, 200], 0.005)


def test_a_side_s_own_stalls_count_even_beside_a_neighbour(monkeypatch):
    def stalling(step, in_turn):
        return 0.01 + 0.1 * (step % 10 == 9)

    sides, options = [steady(0.01), stalling], LoopOptions(min_time=10, max_time=30)
    rates = Machine(monkeypatch, sides, lambda now: 1 + 3 * (8 < now < 12), options, True).rates
    assert rates[1] / rates[0] == pytest.approx(0.5, 0.1)


@pytest.mark.parametrize("seed", range(8))
def test_a_neighbour_s_bursts_leave_the_ratio_alone(monkeypatch, seed):
    rng = random.Random(seed)
    phase, period = rng.uniform(0, 7), rng.uniform(0.5, 3)

    def load(now):
        return 1 + (math.sin(phase + now / period) > 0) * rng.uniform(2, 20)

    machine = Machine(monkeypatch, [steady(0.009), steady(0.01)], load, is_seen=True)
    assert machine.rates == pytest.approx([1 / 0.009, 100])


def test_a_neighbour_that_never_leaves_is_not_waited_for(monkeypatch):
    machine = Machine(monkeypatch, [steady(0.01)] * 2, lambda now: 2, is_seen=True)
    assert machine.schedule.undisturbed_rates() is None
    assert machine.sides[0].reading.seconds < 10


@pytest.mark.parametrize("max_time", [3, 30])
def test_one_side_s_slow_start_is_left_out_of_both(monkeypatch, max_time):
    sides = [lambda step, _: 0.05 if step < 12 else 0.01, steady(0.01)]
    machine = Machine(monkeypatch, sides, options=LoopOptions(min_time=3, max_time=max_time))
    assert all(2.9 < side.reading.seconds < 3.25 for side in machine.sides)
    slow, even = (sum(block.seconds for block in side.warmup) for side in machine.sides)
    assert even == pytest.approx(slow, abs=0.15)
    assert machine.rates == pytest.approx([100, 100])


@pytest.mark.parametrize(
    ("options", "metric", "expected"),
    [
        (LoopOptions(steps=77), "steps", 77),
        (LoopOptions(steps=1, warmup=0), "steps", 1),
        (LoopOptions(min_time=1, max_time=1), "seconds", pytest.approx(1, abs=0.05)),
    ],
)
def test_a_given_length_holds(monkeypatch, options, metric, expected):
    machine = Machine(monkeypatch, [steady(0.004), steady(0.03)], options=options)
    assert [side.metrics()[metric].value for side in machine.sides] == [expected] * 2


def test_turns_are_longer_on_a_gpu_and_few_in_a_long_run(monkeypatch):
    options = LoopOptions(min_time=3600, max_time=3600, block_seconds=0.25, costly_ends=True)
    lengths = [s for _, s in Machine(monkeypatch, [steady(2)] * 2, options=options).order if s]
    assert min(lengths) >= 0.5
    assert len(lengths) < 600
