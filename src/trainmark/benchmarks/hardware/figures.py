"""Several figures from a run: each goes through the timing loop, and the first is the headline."""

import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

from trainmark.benchmarks.hardware.disturbances import Disturbances
from trainmark.core.events import Block, Event, Failure, Measurement, Stopped, Work
from trainmark.core.reporter import Reporter
from trainmark.core.result import Direction
from trainmark.machine.doubts import Doubt, timing_doubts
from trainmark.spec.base import Spec
from trainmark.timing.communicator import Communicator
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.timing.meter import Meter
from trainmark.timing.stopping import LoopOptions

_SPREAD: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "stddev": statistics.pstdev,
}


class Task(NamedTuple):
    step: Callable[[], object]
    wait: Callable[[], object]
    check: Callable[[], str | None]  # what is wrong with the last step's output
    work_per_step: float  # of the whole job


class Figure(NamedTuple):
    rate: float
    interval: list[float] | None
    block_rates: list[float]
    rank_rates: list[float]  # each rank's share of the work, over its own time
    doubts: list[Doubt]


def fixed_loop_options(spec: Spec, count: int) -> LoopOptions:
    """Each step is a block of its own, and so is timed and checked by itself."""
    warmup = 1 if spec.warmup is None else spec.warmup
    return LoopOptions(steps=count, warmup=warmup, max_time=spec.max_time, block_seconds=0)


class Figures:
    def __init__(
        self,
        unit: str,
        options: LoopOptions,
        report: Reporter,
        communicator: Communicator,
        disturbances: Disturbances | None = None,
    ) -> None:
        self._unit, self._options, self._report, self._communicator = (
            unit,
            options,
            report,
            communicator,
        )
        self._disturbances = disturbances
        self.headline: Figure | None = None

    def measure(self, title: str, task: Task) -> Figure:
        """A wrong output raises FloatingPointError, which makes the run invalid."""
        if not self.headline:
            self._report.emit(Work(self._unit))
        collector = _BlockCollector(self._report, title if self.headline else None)
        sample = self._disturbances.sample if self._disturbances else lambda: None

        def check() -> Check:
            sample()
            return Check(error=task.check())

        workload = Workload(
            step=task.step,
            wait=task.wait,
            check=check,
            work_per_step=task.work_per_step,
            untimed_check=True,
        )
        sample()
        run_loop(workload, self._options, Reporter(collector), communicator=self._communicator)
        self._report.phase = "finish"
        if collector.error:
            raise FloatingPointError(f"{title}: {collector.error}")
        figure = Figure(
            *self._communicator.exchange(collector.figure() if collector.blocks else None)[0]
        )
        disturbed = self._disturbances.during(len(figure.block_rates)) if self._disturbances else []
        figure = figure._replace(doubts=[*disturbed, *map(Doubt._make, figure.doubts)])
        self.headline = self.headline or figure
        return figure

    def add(self, name: str, task: Task) -> Figure:
        """Measure it, and report it as a metric with its spread."""
        figure = self.measure(name.replace("_", " "), task)
        self.report(name, figure.rate, figure.interval)
        for ending, summarise in _SPREAD.items():
            better: Direction = "lower" if ending == "stddev" else "higher"
            value = summarise(figure.block_rates)
            self._report.metric(f"{name}_{ending}", value, f"{self._unit}/s", better)
        return figure

    def report(self, name: str, rate: float, interval: list[float] | None) -> None:
        bounds = tuple(interval) if interval else None
        self._report.emit(Measurement(name, rate, f"{self._unit}/s", "higher", bounds))


class _BlockCollector:
    """Keeps a loop's blocks. A Result reads only the headline's, so the others become progress."""

    def __init__(self, report: Reporter, title: str | None) -> None:
        self._report, self._title = report, title
        self.blocks: list[Block] = []
        self.error: str | None = None
        self._warmup_steps = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Block):
            self.blocks.append(event)
        elif isinstance(event, Stopped):
            self._warmup_steps = event.warmup_steps or 0
        if isinstance(event, Failure):
            self.error = event.message
        elif self._title:
            self._report.progress(f"Measuring {self._title}")
        else:
            self._report.emit(event)

    def figure(self) -> Figure:
        done = itertools.accumulate(block.steps for block in self.blocks)
        blocks = self.blocks[sum(steps <= self._warmup_steps for steps in done) :]
        meter = Meter()
        for block in blocks:
            meter.add(block.work, block.seconds)
        reading = meter.read(warmup=0)
        assert reading
        times = [block.rank_seconds or [block.seconds] for block in blocks]
        return Figure(
            reading.rate,
            list(reading.interval) if reading.interval else None,
            [block.work / block.seconds for block in blocks],
            [reading.work / len(times[0]) / sum(own) for own in zip(*times, strict=True)],
            list(timing_doubts(reading, needs_interval=True, has_warmup=self._warmup_steps > 0)),
        )
