"""The one timing loop."""

import dataclasses
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from trainmark.core import pauses, turns
from trainmark.core.events import Alive, Block, Failure, RateEstimate, Stopped
from trainmark.core.reporter import Reporter
from trainmark.timing.clocks import Clock, HostClock
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.meter import COMPILE
from trainmark.timing.stopping import LoopOptions, StoppingRule
from trainmark.timing.turns import TurnHook, TurnRule

C = TypeVar("C", bound="Check")


@dataclass(kw_only=True)
class Check:
    """What a benchmark found in the block just run. The figures are those of a `Block`."""

    error: str | None = None  # it makes the run invalid
    losses: list[float | None] | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    skipped: int | None = None
    correct: list[int] | None = None
    input_wait: float | None = None
    copy: float | None = None
    loader_cpu: float | None = None
    communication: list[float] | None = None

    # How the ranks' values are combined. The other fields take rank 0's.
    REDUCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {
        **dict.fromkeys(("losses", "input_wait", "copy", "loader_cpu"), np.mean),
        "correct": np.sum,
        "skipped": np.max,
        "communication": np.concatenate,
    }

    def leave_out_pause(self, paused: float) -> None:
        """The pause fell within a wait that is about as long, or longer."""

        def shortened(wait: float) -> float:
            return max(0.0, wait - paused) if wait > paused / 2 else wait

        self.input_wait = self.input_wait and shortened(self.input_wait)
        self.copy = self.copy and shortened(self.copy)
        self.communication = self.communication and list(map(shortened, self.communication))


def merge_checks(ranks: Sequence[C]) -> C:
    if len(ranks) == 1:
        return ranks[0]
    merged: dict[str, Any] = {}
    for name, reduce in ranks[0].REDUCTIONS.items():
        if None not in (values := [getattr(each, name) for each in ranks]):
            merged[name] = reduce(values, 0).tolist()
    return dataclasses.replace(ranks[0], **merged)


@dataclass(frozen=True, kw_only=True)
class Workload:
    step: Callable[[], object]
    wait: Callable[[], object]
    check: Callable[[], Check]
    work_per_step: float  # of the whole job
    clock: Clock = field(default_factory=HostClock)
    # Called on every rank after a block, with each rank's check, our step times and its seconds.
    observe: Callable[[list[Any], list[float], float], None] | None = None
    # Where nothing works on between blocks, the clock may stop for a costly check.
    untimed_check: bool = False


class Hook(Protocol):
    """Untimed work between blocks."""

    def steps_until_due(self) -> int | None:
        """The next block is no longer than this."""

    def is_due(self) -> bool:
        """It runs on every rank if any says so."""

    def run(self) -> str | None:
        """Do the work, and return a reason to stop, if there is one."""


def run_loop(
    workload: Workload,
    options: LoopOptions,
    report: Reporter,
    hooks: Sequence[Hook] = (),
    communicator: Communicator = SINGLE_PROCESS,
) -> str:
    """Run and report blocks of steps until rank 0's rule stops them, and return the reason."""
    stopping_rule = StoppingRule(options)
    if turns.is_on():
        stopping_rule = TurnRule(options)
        hooks = [*hooks, TurnHook(stopping_rule, workload, report, communicator)]
    step, mark = workload.step, workload.clock.mark
    reason: str | None = None
    length = stopping_rule.next_length()
    report.phase = stopping_rule.phase
    report.progress("First step, with any compilation")
    if 0 < (options.warmup or 0) < options.compile_steps:
        report.note(f"Compilation takes {options.compile_steps} steps, so part of it is timed.")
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
        step_times = workload.clock.intervals() or ([own] if steps == 1 else [])
        check = workload.check()
        if paused := pauses.between(start, start + own):
            own = _seconds_without_pause(own - paused, steps, recent)
            step_times = [own / steps] * len(step_times)
            check.leave_out_pause(paused)
        ranks = communicator.exchange([own, vars(check)])
        rank_seconds = [each for each, _ in ranks]
        checks = [type(check)(**fields) for _, fields in ranks]
        # Blocks touch: a loader works on during our bookkeeping, so that time must count.
        end = time.perf_counter()
        seconds, paused, start = end - start, pauses.between(start, end), end
        if workload.untimed_check:
            seconds = max(rank_seconds)
        elif paused:
            seconds = _seconds_without_pause(seconds - paused, steps, recent)
        if report.phase != COMPILE:
            recent.append(seconds / steps)
        if workload.observe:
            workload.observe(checks, step_times, seconds)
        if communicator.rank == 0:
            work, merged = steps * workload.work_per_step, merge_checks(checks)
            block = _block(work, steps, seconds, step_times, merged, rank_seconds)
            reason = _record(block, stopping_rule, report)
        else:
            report.emit(Alive())
        if error := next((each.error for each in checks if each.error), None):
            report.emit(Failure("invalid", error))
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
        stopping_rule.update_reading()
    report.emit(Stopped(reason, stopping_rule.warmup_steps))
    return reason


def _seconds_without_pause(seconds: float, steps: int, recent: Sequence[float]) -> float:
    """A GPU empties its queue during a pause, which must not make the block look fast."""
    return max(seconds, steps * statistics.median_low(recent or [0.0]))


def _start_together(workload: Workload, communicator: Communicator) -> float:
    workload.wait()
    communicator.exchange(None)
    return time.perf_counter()


def _block(
    work: float,
    steps: int,
    seconds: float,
    step_times: list[float],
    check: Check,
    rank_seconds: list[float],
) -> Block:
    return Block(
        steps=steps,
        work=work,
        seconds=seconds,
        step_ns=[int(each * 1e9) for each in step_times],
        losses=check.losses,
        learning_rate=check.learning_rate,
        loss_scale=check.loss_scale,
        skipped=check.skipped,
        hits=check.correct,
        input_wait=check.input_wait,
        copy=check.copy,
        loader_cpu=check.loader_cpu,
        communication=check.communication,
        rank_seconds=rank_seconds if len(rank_seconds) > 1 else None,
    )


def _record(block: Block, stopping_rule: StoppingRule, report: Reporter) -> str | None:
    """Report a block, and give the reason to stop, if there is one."""
    report.emit(block)
    before = stopping_rule.reading
    reason = stopping_rule.add(block.steps, block.work, block.seconds)
    if (now := stopping_rule.reading) and now is not before:
        report.emit(
            RateEstimate(rate=now.rate, margin=now.margin, last_step=stopping_rule.last_step)
        )
    report.phase = stopping_rule.phase
    return reason
