"""The one timing loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trainmark.core.events import Reporter
from trainmark.timing.clocks import Clock, HostClock
from trainmark.timing.pacer import Pacer, Plan


class Check(NamedTuple):
    """What a benchmark saw in the block just run, and what is wrong with it, if anything."""

    seen: dict[str, Any]
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    step: Callable[[], object]
    wait: Callable[[], object]
    check: Callable[[], Check]
    work_per_step: float
    clock: Clock = field(default_factory=HostClock)


class Hook(Protocol):
    """Untimed work between blocks."""

    def steps_until_due(self) -> int | None:
        """The next block is no longer than this."""

    def is_due(self) -> bool: ...

    def run(self) -> str | None:
        """Do the work; the answer is a reason to stop, if there is one."""


def run_loop(workload: Workload, plan: Plan, report: Reporter, hooks: Sequence[Hook] = ()) -> str:
    """Run and report blocks of steps until the plan says stop; the answer is the reason."""
    pacer = Pacer(plan)
    step, mark = workload.step, workload.clock.mark
    reason: str | None = None
    report.phase = pacer.phase
    report.progress("First step, with any compilation")
    workload.wait()
    start = time.perf_counter()
    while reason is None:
        report.phase = pacer.phase
        due = [steps for hook in hooks if (steps := hook.steps_until_due())]
        steps = min([pacer.next_length(), *due])
        mark()
        for _ in range(steps):
            step()
            mark()
        workload.wait()
        # Blocks touch: a loader works on during our bookkeeping, so that time must count.
        end = time.perf_counter()
        work, seconds, start = steps * workload.work_per_step, end - start, end

        laps = workload.clock.laps() or ([seconds] if steps == 1 else [])
        seen, fault = workload.check()
        nanoseconds = [int(lap * 1e9) for lap in laps]
        report.emit("block", steps=steps, work=work, seconds=seconds, step_ns=nanoseconds, **seen)
        shown = pacer.reading
        reason = pacer.add(steps, work, seconds)
        if pacer.reading and pacer.reading is not shown:
            rate, margin = pacer.reading.rate, pacer.reading.margin
            report.emit("estimate", rate=rate, margin=margin, last_step=pacer.last_step)
        if fault:
            report.emit("failure", status="invalid", message=fault)
            reason = "invalid"
        for hook in hooks:
            if not fault and hook.is_due():
                reason = hook.run() or reason
                workload.wait()
                start = time.perf_counter()
    if pacer.reading:
        pacer.look()
    report.emit("stop", reason=reason, warmup_steps=pacer.warmup_steps)
    return reason
