"""The timing loop by turns: where a turn ends, and the untimed steps with which the next begins."""

import bisect
from typing import TYPE_CHECKING

from trainmark.core import turns
from trainmark.core.events import Failure
from trainmark.core.reporter import Reporter
from trainmark.core.turns import TurnEnded
from trainmark.timing.communicator import Communicator
from trainmark.timing.intervals import MIN_BLOCKS
from trainmark.timing.meter import COMPILE, SETTLING, WARMUP, Reading
from trainmark.timing.stopping import LoopOptions, StoppingRule

if TYPE_CHECKING:
    from trainmark.timing.loop import Workload

# Blocks are longer on a GPU and between ranks, and so are turns: 1 s, against 0.2 s.
BLOCKS_IN_A_TURN = 4
# Of a turn. Caches refill, threads find their cores, and a loader loses any head start.
LEAD_IN = 0.1


class TurnRule(StoppingRule):
    """Only a fixed length ends the loop from here. Otherwise all sides end together."""

    def __init__(self, options: LoopOptions) -> None:
        super().__init__(options)
        self._turn_ends = 0.0  # in timed seconds
        self._timed_work = 0.0
        self._common_warmup: float | None = None

    @property
    def _timed(self) -> float:
        return self._seconds_at[-1] - self._seconds_at[self._untimed_blocks]

    def _steps_in(self, seconds: float) -> int:
        """At the pace of the last block."""
        steps = self._steps_at[-1] - self._steps_at[-2]
        return round(seconds * steps / max(self._seconds_at[-1] - self._seconds_at[-2], 1e-9))

    def next_length(self) -> int:
        length, left = super().next_length(), self._turn_ends - self._timed
        return min(length, max(1, self._steps_in(left))) if left > 0 else length

    def add(self, steps: int, work: float, seconds: float) -> str | None:
        if self.phase not in (COMPILE, WARMUP):
            self._timed_work += work
        return super().add(steps, work, seconds)

    def _reason_to_stop(self) -> str | None:
        return "length" if super()._reason_to_stop() == "length" else None

    def is_turn_over(self) -> bool:
        """The first wait comes after compilation and any fixed warm-up."""
        if not self.steps_done or self.phase in (COMPILE, WARMUP):
            return False
        is_over = self._steps_in(self._turn_ends - self._timed) < 1
        return is_over and self.steps_done != self.last_step

    def state(self) -> TurnEnded:
        measured = self._seconds_at[-1] - self._seconds_at[self._warmup_blocks]
        blocks = len(self._steps_at) - 1 - self._warmup_blocks
        has_enough = measured >= self.options.min_time and blocks >= MIN_BLOCKS
        return TurnEnded(
            work=self._timed_work,
            seconds=self._timed,
            warmup=self._timed - measured,
            shortest_turn=BLOCKS_IN_A_TURN * self.options.block_seconds,
            has_enough=has_enough and self.last_step is None,
            max_time=self.options.max_time,
        )

    def lead_in_steps(self) -> int:
        """0 for long steps, beside which the cost of a switch is small."""
        seconds = LEAD_IN * BLOCKS_IN_A_TURN * self.options.block_seconds
        return min(self._steps_in(seconds), self._length)

    def begin(self, turn: turns.Turn) -> None:
        self._turn_ends = self._timed + turn.seconds
        self._common_warmup = None if turn.seconds else turn.warmup

    def update_reading(self) -> Reading:
        reading = super().update_reading()
        if self._common_warmup is not None and self.phase == SETTLING:
            first = self._untimed_blocks
            until = self._seconds_at[first] + self._common_warmup - 1e-9
            cut = bisect.bisect_left(self._seconds_at, until, first)
            if cut < len(self._seconds_at) - 1:  # or its last block alone outlasts that
                self._warmup_blocks = cut
            self.reading = reading = self._meter.read(self._warmup_blocks) or reading
        return reading


class TurnHook:
    """Waits for the other sides' turns. Only rank 0's rule knows the blocks."""

    def __init__(
        self, rule: TurnRule, workload: "Workload", report: Reporter, communicator: Communicator
    ) -> None:
        self._rule, self._workload = rule, workload
        self._report, self._communicator = report, communicator

    def steps_until_due(self) -> None:
        return None

    def is_due(self) -> bool:
        return self._rule.is_turn_over()

    def run(self) -> str | None:
        rule, workload, exchange = self._rule, self._workload, self._communicator.exchange
        leads = self._communicator.rank == 0
        state, lead_in = exchange([vars(rule.state()), rule.lead_in_steps()] if leads else None)[0]
        turn = turns.wait(self._report.emit, TurnEnded(**state))
        if leads:
            rule.begin(turn)
        if not turn.seconds:
            return "turns"
        if not lead_in:
            return None
        for _ in range(lead_in):
            workload.step()
        workload.wait()
        if error := next(filter(None, exchange(workload.check().error)), None):
            self._report.emit(Failure("invalid", error))
            return "invalid"
        return None
