"""The rule that chooses each block's length and the stop. It reads no clock of its own."""

import math
from dataclasses import dataclass

from trainmark.timing.meter import COMPILE, MEASURE, SETTLING, WARMUP, Meter, Reading

TARGET_MARGIN = 0.02
# Stopping on a margin that few batches back would favour lucky, narrow intervals.
BATCHES_TO_STOP = 10
READING_GROWTH = 1.2
# Untimed steps after compilation when the length is fixed, so that a seed fixes the weights.
SETTLING_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    steps: int | None = None  # timed steps
    total_steps: int | None = None  # or all steps, warm-up included
    warmup: int | None = None
    min_time: float = 0.0
    max_time: float | None = None
    compile_steps: int = 1
    block_seconds: float = 0.05
    # Where a block's end empties a GPU's queue or synchronises ranks, blocks always stay long.
    costly_ends: bool = False


class StoppingRule:
    def __init__(self, options: LoopOptions) -> None:
        self.options = options
        self.steps_done = 0
        self.reading: Reading | None = None
        self._meter = Meter()
        self._steps_at = [0]  # before each block, and after the last
        self._seconds_at = [0.0]
        self._warmup_blocks = 0
        self._untimed_blocks = 0
        self._next_reading_at = 1.0
        self._length = 1
        if options.warmup is not None:
            self._untimed = options.warmup
        elif options.total_steps is not None:
            self._untimed = min(options.compile_steps, options.total_steps - 1)
        else:
            self._untimed = options.compile_steps + (SETTLING_STEPS if options.steps else 0)

    @property
    def phase(self) -> str:
        """Of the next block."""
        if self.steps_done < self._untimed:
            return COMPILE if self.steps_done < self.options.compile_steps else WARMUP
        return SETTLING if self.options.warmup is None else MEASURE

    @property
    def warmup_steps(self) -> int:
        return max(self._steps_at[self._warmup_blocks], min(self._untimed, self.steps_done))

    @property
    def last_step(self) -> int | None:
        """The count at which a run of fixed length ends."""
        if self.options.steps is None:
            return self.options.total_steps
        return max(self._untimed, self.warmup_steps) + self.options.steps

    def next_length(self) -> int:
        if self.steps_done < self.options.compile_steps:
            return 1
        if self.steps_done < self._untimed:
            return min(self._length, self._untimed - self.steps_done)
        if self.last_step is None:
            return self._length
        short_enough = self._length if self.options.costly_ends else max(1, self.last_step // 60)
        return min(self._length, short_enough, self.last_step - self.steps_done)

    def add(self, steps: int, work: float, seconds: float) -> str | None:
        """Take a finished block, and return the reason to stop, if there is one."""
        phase = self.phase
        self._meter.add(work, seconds, phase)
        self.steps_done += steps
        self._steps_at.append(self.steps_done)
        self._seconds_at.append(self._seconds_at[-1] + seconds)
        fitting = self.options.block_seconds * steps / max(seconds, 1e-9)
        if not self._length / 2 < fitting < self._length * 2:
            self._length = max(1, min(math.ceil(fitting), 10 * self._length))
        if phase in (COMPILE, WARMUP):
            self._warmup_blocks = self._untimed_blocks = len(self._steps_at) - 1
            return "length" if self.steps_done == self.options.total_steps else None
        return self._reason_to_stop()

    def update_reading(self) -> Reading:
        """Read the meter, and move the end of warm-up to where it says."""
        reading = self._meter.read()
        assert reading
        if self.options.steps and not self._is_slow_start(reading):
            reading = self._meter.read(self._warmup_blocks)
            assert reading
        self.reading, self._warmup_blocks = reading, reading.warmup_blocks
        self._next_reading_at = (len(self._steps_at) - 1 - self._untimed_blocks) * READING_GROWTH
        return reading

    def _is_slow_start(self, reading: Reading) -> bool:
        """Only a start that is plainly slow may lengthen a run of fixed length."""
        first, cut = self._warmup_blocks, reading.warmup_blocks
        seconds = self._seconds_at[cut] - self._seconds_at[first]
        pace = reading.seconds / (self.steps_done - self._steps_at[cut])
        expected = pace * (self._steps_at[cut] - self._steps_at[first])
        return cut > first and seconds > 1.5 * expected and seconds - expected > 0.2

    def _is_out_of_time(self) -> bool:
        limit = self.options.max_time
        if limit is None:
            return False
        measured = self._seconds_at[-1] - self._seconds_at[self._warmup_blocks]
        with_warmup = self._seconds_at[-1] - self._seconds_at[self._untimed_blocks]
        return measured >= limit or (
            with_warmup >= 1.5 * limit and measured >= self.options.min_time
        )

    def _reason_to_stop(self) -> str | None:
        blocks = len(self._steps_at) - 1 - self._untimed_blocks
        at_an_end = self.steps_done == self.last_step or self._is_out_of_time()
        if blocks < self._next_reading_at and not at_an_end:
            return None
        reading = self.update_reading()
        if self.steps_done == self.last_step:
            return "length"
        precise = (
            self.last_step is None
            and reading.seconds >= self.options.min_time
            and reading.independent_batches >= BATCHES_TO_STOP
            and reading.margin is not None
            and reading.margin <= TARGET_MARGIN
            and not reading.drift
        )
        return "precision" if precise else "max_time" if self._is_out_of_time() else None
