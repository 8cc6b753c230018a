"""Turns the steps and phases that a user's own loop announces into events."""

import sys
import time
from collections import Counter
from collections.abc import Callable

from trainmark.core import pauses
from trainmark.core.events import Block, PhaseEnded
from trainmark.core.reporter import Reporter
from trainmark.timing.meter import COMPILE, MEASURE, SETTLING, WARMUP

TIMED_PHASES = ("train", "training", MEASURE)
_UNMARKED = "other"

_BLOCK_SECONDS = 0.05
_BLOCK_SHARE_OF_THE_RUN = 0.0005  # so that a long run's blocks stay few
_MOST_STEP_TIMES = 200_000


def wait_for_devices() -> None:
    """Work that is only queued on a GPU is not done. This neither imports nor starts anything."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        cuda.synchronize()
    backends = sys.modules.get("jax._src.xla_bridge")
    if backends and backends.backends_are_initialized():
        for array in sys.modules["jax"].live_arrays():  # JAX queues on a CPU too
            if not array.is_deleted():
                array.block_until_ready()
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager and getattr(eager.context_safe(), "_initialized", False):
        tf = sys.modules["tensorflow"]
        if tf.executing_eagerly() and tf.config.list_logical_devices("GPU"):
            tf.test.experimental.sync_devices()
    if arrays := getattr(sys.modules.get("mxnet"), "nd", None):
        arrays.waitall()


class StepTimer:
    def __init__(self, report: Reporter, warmup: int | None, wait: Callable[[], object]) -> None:
        self.phase: str | None = None
        self._report, self._warmup, self._wait = report, warmup, wait
        self._untimed = 1 if warmup is None else warmup
        self._began = self._phase_began = time.perf_counter()
        self._paused = 0.0  # the steps' clock stands still in other phases
        self._block_began = self._last_step = self._began
        self._checked_until = self._began  # for Ctrl-Z
        self._suspended = 0.0  # within this block
        self._step_ns: list[int] = []
        self._work: float = 0
        self._steps_done = 0
        self._has_queue = False
        self._timed: set[str | None] = {None, *TIMED_PHASES}
        self._uncounted: Counter[str] = Counter()

    def step(self, work: float) -> None:
        if self.phase not in self._timed:
            self._uncounted[self.phase or _UNMARKED] += 1
            return
        now = time.perf_counter() - self._paused
        self._step_ns.append(int((now - self._last_step) * 1e9))
        self._last_step = now
        self._work += work
        long_enough = max(_BLOCK_SECONDS, (now - self._began) * _BLOCK_SHARE_OF_THE_RUN)
        is_full = now - self._block_began >= long_enough and self._work > 0
        if is_full or self._steps_done + len(self._step_ns) in (1, self._untimed):
            self._end_block()

    def _end_block(self) -> None:
        """The block ends with its last step, and with whatever that left queued."""
        began = time.perf_counter()
        self._wait()
        waited = time.perf_counter() - began
        seconds = self._last_step + waited - self._block_began
        # Where the device lags behind, the times between calls are not those of the steps.
        self._has_queue |= waited > max(1e-3, 0.02 * seconds)
        keep_step_times = not self._has_queue and self._steps_done < _MOST_STEP_TIMES
        if self._steps_done < self._untimed:
            self._report.phase = WARMUP if self._steps_done else COMPILE
        else:
            self._report.phase = SETTLING if self._warmup is None else MEASURE
        self._look_for_suspension(began + waited)
        if self._suspended and self._steps_done >= self._untimed:
            # Its length is known only roughly, and a GPU works on meanwhile.
            self._report.note("The steps around a pause are left out of the throughput.")
        else:
            since = began - self._paused - self._last_step  # other code may have run
            block = Block(
                time=time.time() - pauses.total() - since + pauses.between(began - since, began),
                steps=len(self._step_ns),
                work=self._work,
                seconds=max(seconds - self._suspended, 1e-9),
                step_ns=self._step_ns if keep_step_times else [],
            )
            self._report.emit(block)
        self._steps_done += len(self._step_ns)
        self._block_began = self._last_step = self._last_step + waited
        self._step_ns, self._work, self._suspended = [], 0, 0.0

    def _look_for_suspension(self, now: float) -> None:
        if self.phase in self._timed:
            self._suspended += pauses.between(self._checked_until, now)
        self._checked_until = now

    def enter(self, phase: str | None) -> None:
        if self._step_ns and phase not in self._timed:
            self._end_block()
        self._wait()
        now, was_timed = time.perf_counter(), self.phase in self._timed
        self._look_for_suspension(now)
        if not was_timed:
            self._paused += now - self._phase_began
        # With steps, the meter tells warm-up from measuring; without, the user's mark is all.
        if not was_timed or (self.phase and not self._steps_done and not self._step_ns):
            seconds = now - self._phase_began - pauses.between(self._phase_began, now)
            self._report.emit(PhaseEnded(self.phase or _UNMARKED, seconds))
        if phase in TIMED_PHASES:
            self._timed.discard(None)  # whoever marks training means that the rest is not
        self.phase, self._phase_began = phase, now

    def finish(self) -> None:
        if self._step_ns:
            self._end_block()
        self.enter(None)
        for phase, count in self._uncounted.items():
            self._report.note(f"{count:,} step(s) in the phase {phase!r} are not timed.")
        if self._steps_done and self._steps_done <= self._untimed:
            self._report.note("There is no throughput, because every step was warm-up.")
