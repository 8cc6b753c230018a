"""The one timing loop."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from trainmark.core import pauses
from trainmark.core.events import Reporter
from trainmark.timing.clocks import Clock, HostClock
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.meter import COMPILE
from trainmark.timing.stopping import LoopOptions, StoppingRule

Seen = dict[str, Any]

_WAITS = ("input_wait", "copy", "communication")  # the seconds among what a check sees


class Check(NamedTuple):
    """What a benchmark saw in the block just run, and what is wrong with it, if anything."""

    seen: Seen
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    step: Callable[[], object]
    wait: Callable[[], object]
    check: Callable[[], Check]
    work_per_step: float  # of the whole job
    clock: Clock = field(default_factory=HostClock)
    merge: Callable[[list[Seen]], Seen] = itemgetter(0)  # what the ranks saw, as one
    # Called on every rank after a block, with what each rank saw, our laps and its seconds.
    observe: Callable[[list[Seen], list[float], float], None] | None = None
    # Where nothing works on between blocks, the clock may stop for a costly check.
    untimed_check: bool = False


class Hook(Protocol):
    """Untimed work between blocks."""

    def steps_until_due(self) -> int | None:
        """The next block is no longer than this."""

    def is_due(self) -> bool:
        """It runs on every rank if any says so."""

    def run(self) -> str | None:
        """Do the work; the answer is a reason to stop, if there is one."""


def run_loop(
    workload: Workload,
    options: LoopOptions,
    report: Reporter,
    hooks: Sequence[Hook] = (),
    communicator: Communicator = SINGLE_PROCESS,
) -> str:
    """Run and report blocks of steps until rank 0's plan says stop; the answer is the reason."""
    stopping_rule = StoppingRule(options)
    step, mark = workload.step, workload.clock.mark
    reason: str | None = None
    length = stopping_rule.next_length()
    report.phase = stopping_rule.phase
    report.progress("First step, with any compilation")
    if 0 < (options.warmup or 0) < options.compile_steps:
        report.note(
            f"Compilation takes {options.compile_steps} steps, so the rate includes some of it."
        )
    recent: deque[float] = deque(maxlen=5)  # seconds a step, in the last blocks
    start = _start_together(workload, communicator)
    while reason is None:
        steps = min([length, *(due for hook in hooks if (due := hook.steps_until_due()))])
        mark()
        for _ in range(steps):
            step()
            mark()
        workload.wait()
        own = time.perf_counter() - start
        laps = workload.clock.laps() or ([own] if steps == 1 else [])
        seen, fault = workload.check()
        if paused := pauses.between(start, start + own):
            own = _unpaused(own - paused, steps, recent)
            laps = [own / steps] * len(laps)
            seen |= {key: _less(seen[key], paused) for key in _WAITS if key in seen}
        ranks = communicator.exchange([own, seen, fault])
        # Blocks touch: a loader works on during our bookkeeping, so that time must count.
        end = time.perf_counter()
        seconds, paused, start = end - start, pauses.between(start, end), end
        if workload.untimed_check:
            seconds = max(each for each, *_ in ranks)
        elif paused:
            seconds = _unpaused(seconds - paused, steps, recent)
        if report.phase != COMPILE:
            recent.append(seconds / steps)
        if workload.observe:
            workload.observe([seen for _, seen, _ in ranks], laps, seconds)
        if communicator.rank == 0:
            reason = _account(workload, stopping_rule, report, steps, seconds, laps, ranks)
        else:
            report.emit("alive")
        if fault := next((fault for *_, fault in ranks if fault), None):
            report.emit("failure", status="invalid", message=fault)
            reason = "invalid"
            break
        decision = [reason, stopping_rule.next_length(), [hook.is_due() for hook in hooks]]
        decisions = communicator.exchange(decision)
        reason, length, _ = decisions[0]
        for index, hook in enumerate(hooks):
            if any(due[index] for *_, due in decisions):
                reason = hook.run() or reason
                start = _start_together(workload, communicator)
        if workload.untimed_check:
            start = _start_together(workload, communicator)
    if stopping_rule.reading:
        stopping_rule.look()
    report.emit("stop", reason=reason, warmup_steps=stopping_rule.warmup_steps)
    return reason


def _unpaused(seconds: float, steps: int, recent: Sequence[float]) -> float:
    """A GPU empties its queue during a pause, which must not make the block look fast."""
    return max(seconds, steps * statistics.median_low(recent or [0.0]))


def _less(wait: Any, paused: float) -> Any:
    """The pause fell within a wait that is about as long, or longer."""
    if isinstance(wait, list):
        return [_less(each, paused) for each in wait]
    return max(0.0, wait - paused) if wait > paused / 2 else wait


def _start_together(workload: Workload, communicator: Communicator) -> float:
    workload.wait()
    communicator.exchange(None)
    return time.perf_counter()


def _account(
    workload: Workload,
    stopping_rule: StoppingRule,
    report: Reporter,
    steps: int,
    seconds: float,
    laps: list[float],
    ranks: list[Any],
) -> str | None:
    """Report a block, and give the reason to stop, if there is one."""
    rank_seconds, sights, _ = zip(*ranks, strict=True)
    work, seen = steps * workload.work_per_step, workload.merge(list(sights))
    if len(ranks) > 1:
        seen["rank_seconds"] = rank_seconds
    if "operators" in seen:  # TRANSITION
        report.emit("operators", operators=seen["operators"])
    nanoseconds = [int(lap * 1e9) for lap in laps]
    report.emit("block", steps=steps, work=work, seconds=seconds, step_ns=nanoseconds, **seen)
    shown = stopping_rule.reading
    reason = stopping_rule.add(steps, work, seconds)
    if stopping_rule.reading and stopping_rule.reading is not shown:
        rate, margin = stopping_rule.reading.rate, stopping_rule.reading.margin
        report.emit("estimate", rate=rate, margin=margin, last_step=stopping_rule.last_step)
    report.phase = stopping_rule.phase
    return reason
