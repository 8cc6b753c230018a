"""Runs that stay alive together and take turns, so that whatever the machine does meets them all.

One side works at a time: in start-up, in each of its turns, and as it ends.
"""

import contextlib
import dataclasses
import queue
import secrets
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from trainmark.agent.request import TurnOrder, TurnRequest
from trainmark.core.events import Event, Listener, Measurement, Note, TurnStarted
from trainmark.core.result import Metric, Result
from trainmark.core.serialization import from_json
from trainmark.core.turns import Turn
from trainmark.launchers import Turns
from trainmark.launchers.multi_host import run_in_parallel
from trainmark.results.finalize import finalize
from trainmark.runner import Runner
from trainmark.runner.recorder import Recorder
from trainmark.runner.turn_schedule import Schedule
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.store import Store

UNDISTURBED = "undisturbed_throughput"  # either all sides have this metric, or none

_BENCHMARKS = ("train", "input", "allreduce")  # those with one timing loop
_POLL_SECONDS = 0.1
_NO_ROOM = "the sides do not fit in memory together"
_NOTE = "It took turns with another process. Its waits, and each turn's lead-in, are not timed."


class NoTurnsError(Exception):
    """Run whole processes instead. The message says why, as a clause, and nothing was stored."""


def check_can_take_turns(spec: Spec, plan: Plan) -> None:
    is_to_the_step = isinstance(spec, TrainSpec) and (
        any((spec.epochs, spec.checkpoint_dir, spec.eval, spec.evaluates_while_training))
        or (spec.steps and spec.schedule != "constant")
    )
    obstacles = {
        "a watched program cannot be paused between its steps": spec.benchmark == "watch",
        f"`{spec.benchmark}` cannot be paused between its steps": spec.benchmark not in _BENCHMARKS,
        "untimed steps would shift the epochs, schedule, evaluations or saves": is_to_the_step,
        "with --cold, one side would fill the page cache for the other": getattr(spec, "cold", 0),
        "--gpu-clocks applies to both sides at once": spec.gpu_clocks,
        "the job's hosts or tasks were started one by one": plan.hosts_count > 1 and not plan.hosts,
        "both sides would listen at the same --rendezvous": plan.rendezvous,
        "server hosts cannot be paused": plan.server_hosts,
    }
    if reason := next((text for text, holds in obstacles.items() if holds), None):
        raise NoTurnsError(reason)


class Group:
    """The sides' threads. Only the one whose turn it is touches the schedule."""

    def __init__(self, runs: Sequence[tuple[Runner, Plan]], stop_at_failure: bool) -> None:
        self._runs, self._stop_at_failure = runs, stop_at_failure
        self._id, self._schedule = secrets.token_hex(8), Schedule(len(runs))
        self._grants = [queue.SimpleQueue[Turn]() for _ in runs]
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._gpus: set[frozenset[str]] = set()
        self.recorders: dict[int, Recorder] = {}
        self.cut_short: set[int] = set()  # by another side's end
        self.obstacle: str | None = None

    def run(self) -> None:
        self._pass_on()
        run_in_parallel([partial(self._run, side) for side in range(len(self._runs))], self._stop)
        for side, rate in enumerate(self._schedule.undisturbed_rates() or []):
            unit = finalize((recorder := self.recorders[side]).events).metrics["throughput"].unit
            recorder.record(Measurement(UNDISTURBED, rate, unit, "higher"))

    def _run(self, side: int) -> None:
        if self._wait(side) is None:
            return
        runner, plan = self._runs[side]

        def listen(event: Event) -> None:
            with self._lock:
                runner.listener(event)

        neighbours = [i for i, (_, other) in enumerate(self._runs) if _share_a_host(plan, other)]
        order = TurnOrder(neighbours.index(side), len(neighbours))
        turns = Turns(order, partial(self._on_turn_ended, side))
        self.recorders[side] = recorder = runner.record(plan, listen, self._stop, turns)
        recorder.record(Note(_NOTE))
        result = finalize(recorder.events)
        self.obstacle = self.obstacle or _obstacle_in(result, is_first=not side)
        is_fatal = result.status == "interrupted" or (result.error and self._stop_at_failure)
        if self.obstacle or is_fatal:
            self._stop.set()
        self._schedule.remove(side)
        self._pass_on()

    def _on_turn_ended(self, side: int, hosts: list[Any], listener: Listener) -> Turn | None:
        requests = [from_json(TurnRequest, each) for each in hosts]
        self._gpus.add(frozenset(uuid for each in requests for uuid in each.gpus))
        if not all(each.all_sides_fit for each in requests):
            self.obstacle = _NO_ROOM
        elif len(self._gpus) > 1:
            self.obstacle = "the sides use different GPUs, which would cool while they wait"
        if self.obstacle:
            self._stop.set()
        self._schedule.add(side, requests[0].state, any(each.was_disturbed for each in requests))
        self._pass_on()
        if (turn := self._wait(side)) and turn.seconds:
            listener(TurnStarted(self._id, time.time()))
        return turn

    def _pass_on(self) -> None:
        if self._schedule.has_sides and not self._stop.is_set():
            side, turn = self._schedule.next_turn()
            self._grants[side].put(turn)

    def _wait(self, side: int) -> Turn | None:
        while not self._stop.is_set():
            with contextlib.suppress(queue.Empty):
                return self._grants[side].get(timeout=_POLL_SECONDS)
        self.cut_short.add(side)
        return None


def _share_a_host(one: Plan, other: Plan) -> bool:
    return one.hosts == other.hosts or not set(one.hosts).isdisjoint(other.hosts)


def _obstacle_in(result: Result, is_first: bool) -> str | None:
    if result.status == "out_of_memory":
        return _NO_ROOM
    if "busy or unavailable" in (result.error or "") and not is_first:
        return "the GPU admits only one process"
    if any(doubt.kind == "gpu_thermal" for doubt in result.diagnosis.doubts):
        return "the GPU is slowed by heat, which one side would pass on to the other"
    return None


def record_by_turns(
    runs: Sequence[tuple[Runner, Plan]], stop_at_failure: bool = True
) -> dict[int, Recorder]:
    """One process of each, by index. The first starts first.

    After a failure, those that it cut short are missing.
    """
    for runner, plan in runs:
        check_can_take_turns(runner.spec, plan)
    group = Group([(each, dataclasses.replace(p, repeats=1)) for each, p in runs], stop_at_failure)
    try:
        group.run()
    except BaseException:
        for side, recorder in group.recorders.items():
            runs[side][0].results.append(recorder.finish())
        raise
    for side in list(group.recorders):
        if group.obstacle or side in group.cut_short:
            group.recorders.pop(side).discard()
    if group.obstacle:
        raise NoTurnsError(group.obstacle)
    return group.recorders


def paired_rate(result: Result) -> Metric:
    """The throughput to set against that of the runs that it took turns with."""
    return result.metrics.get(UNDISTURBED) or result.metrics.get("throughput") or Metric(None, "")


def run_pair(
    first: Spec, second: Spec, store: Store | None, listener: Listener
) -> list[Result | None]:
    """Like `run_spec` for two single runs. A side has no Result if the other's failure ended it."""
    one, other = runners = [Runner(spec, store, listener) for spec in (first, second)]
    for runner in runners:  # before any machine is rented
        check_can_take_turns(runner.spec, Plan.for_spec(runner.spec))

    def run(*plans: Plan) -> None:
        recorders = record_by_turns(list(zip(runners, plans, strict=True)))
        with contextlib.ExitStack() as finishing:  # each, even if the other was refused
            for side, recorder in recorders.items():
                finishing.callback(runners[side].finish, recorder)

    def run_with(plan: Plan) -> None:
        other.guarded(partial(run, plan))

    one.guarded(run_with)
    return [next(iter(runner.results), None) for runner in runners]
