"""What one process measured, worked out from its events."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from trainmark.core.events import (
    Block,
    Done,
    Evaluation,
    Event,
    Facts,
    Failure,
    Measurement,
    MonitorSeries,
    PhaseEnded,
    ProcessEnded,
    ProcessStarted,
    Ranks,
    ResourceUsage,
    Shares,
    Stopped,
    Work,
)
from trainmark.core.result import Metric, RankInfo
from trainmark.results.monitors import EVALUATION, Span, find_spans, summarise, usage_metrics

# NumPy and the meter load only for blocks: they would add a third to the time of `watch -- true`.
if TYPE_CHECKING:
    from trainmark.timing.meter import Reading

E = TypeVar("E", bound=Event)
Metrics = Iterator[tuple[str, Metric]]

UNFINISHED = Failure("incomplete", "The run has not ended, or its command was killed.")


def processes_of(events: Iterable[Event]) -> list["Process"]:
    """One for each repeat."""
    by_repeat = defaultdict(list)
    for event in events:
        by_repeat[event.repeat].append(event)
    return [Process(own) for own in by_repeat.values()]


class Process:
    def __init__(self, events: Iterable[Event]) -> None:
        self._events: dict[type, list[Any]] = defaultdict(list)
        for event in events:
            self._events[type(event)].append(event)
        self._blocks = self.all(Block)
        self.reading = self._read()
        cut = self.reading.warmup_blocks if self.reading else len(self._blocks)
        self.warmup, self.measured = self._blocks[:cut], self._blocks[cut:]
        self.work = self.last(Work) or Work("samples")
        self.shares = (self.last(Shares) or Shares({})).factors
        self.stop = stopped.reason if (stopped := self.last(Stopped)) else None
        self._is_timed = not any(e.from_log for e in (*self._blocks, *self.all(Evaluation)))

    def all(self, kind: type[E]) -> list[E]:
        return self._events[kind]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.all(kind)), None)

    def _read(self) -> "Reading | None":
        if not self._blocks:
            return None
        from trainmark.timing.meter import Meter

        meter, cut, stopped = Meter(), 0, self.last(Stopped)
        left = stopped.warmup_steps if stopped else None
        for block in self._blocks:
            meter.add(block.work, block.seconds, block.phase)
            if left is not None and block.steps <= left:
                cut, left = cut + 1, left - block.steps
            elif left is not None:
                left = -1
        return meter.read(None if left is None else cut)

    @property
    def failure(self) -> Failure | None:
        """None if all went well. The first failure is the real one."""
        if failures := self.all(Failure):
            return failures[0]
        if not self.all(Done):
            return UNFINISHED
        skipped, steps = sum(block.skipped or 0 for block in self.measured), _steps(self.measured)
        if skipped > steps / 2:
            cause = f"fp16 gradients overflowed in {skipped:,} of {steps:,} timed steps."
            return Failure("invalid", cause)
        return None

    def metrics(self) -> dict[str, Metric]:
        found = dict([*self._speed(), *self._start_up(), *self._learning(), *self._communication()])
        for each in self.all(Measurement):
            low, high = each.interval or (None, None)
            kind: Any = each.interval_kind or ("within_run" if low else None)
            found[each.name] = Metric(each.value, each.unit, each.better, low, high, kind)
        if (start := self.last(ProcessStarted)) and (end := self.last(ProcessEnded)):
            found["wall_time"] = Metric(end.time - start.time, "s", "lower")
        monitors = summarise([(self.all(MonitorSeries), [])])
        return found | dict(usage_metrics(monitors, self.last(ResourceUsage)))

    def spans(self) -> list[Span]:
        """Its phases, as far as they are known."""
        start, end = self.last(ProcessStarted), self.last(ProcessEnded)
        if not (start and end and self._is_timed):
            return []
        marked = [Span(e.time - e.seconds, e.time, e.name) for e in self.all(PhaseEnded)]
        # Where evaluating is what is measured, its blocks have no step times.
        if all(block.step_ns is not None for block in self._blocks):
            marked += [Span(e.time - e.seconds, e.time, EVALUATION) for e in self.all(Evaluation)]
        return find_spans(start.time, end.time, self.warmup, self.measured, marked)

    def _speed(self) -> Metrics:
        reading, unit, blocks = self.reading, self.work.unit, self.measured
        if not reading:
            yield "throughput", Metric(None, f"{unit}/s", "higher")
            return
        import numpy as np

        low, high = reading.interval or (None, None)
        kind: Any = "within_run" if low else None
        work = int(reading.work) if reading.work.is_integer() else reading.work
        yield "throughput", Metric(reading.rate, f"{unit}/s", "higher", low, high, kind)
        yield "samples", Metric(work, unit)
        yield "step_time_mean", Metric(reading.seconds / _steps(blocks), "s", "lower")
        yield "seconds", Metric(reading.seconds, "s")
        yield "steps", Metric(_steps(blocks), "steps")
        yield "warmup_steps", Metric(_steps(self.warmup), "steps")
        times = [lap for block in blocks for lap in block.step_ns or []]
        for name, share in (("median", 0.5), ("p99", 0.99)):
            value = float(np.quantile(times, share)) / 1e9 if len(times) == _steps(blocks) else None
            yield f"step_time_{name}", Metric(value, "s", "lower")
        if (waited := total_if_known(block.input_wait for block in blocks)) is not None:
            yield "input_wait", Metric(waited / reading.seconds, "fraction", "lower")

    def ranks(self) -> list[RankInfo]:
        """Where each rank ran, its mean step time, and that less its waits for communication."""
        steps, places = _steps(self.measured), self.last(Ranks)
        totals = _rank_totals([block.rank_seconds for block in self.measured])
        waits = _rank_totals([block.communication for block in self.measured])
        return [
            place.merged(
                RankInfo(
                    step_time=totals[rank] / steps if totals else None,
                    compute_time=(totals[rank] - waits[rank]) / steps if totals and waits else None,
                )
            )
            for rank, place in enumerate(places.ranks if places else [])
        ]

    def _communication(self) -> Metrics:
        if self.reading and (waits := _rank_totals([b.communication for b in self.measured])):
            share = statistics.fmean(waits) / self.reading.seconds
            yield "exposed_communication", Metric(share, "fraction", "lower")

    def _start_up(self) -> Metrics:
        first = next((block for block in self._blocks if block.steps), None)
        if first and (start := self.last(ProcessStarted)) and self._is_timed:
            yield "time_to_first_step", Metric(first.time - start.time, "s", "lower")
        if not self.reading:
            return
        from trainmark.timing.meter import COMPILE

        if _steps(compiling := [block for block in self.warmup if block.phase == COMPILE]):
            extra = sum(block.seconds - block.work / self.reading.rate for block in compiling)
            yield "compile_time", Metric(max(extra, 0.0), "s", "lower")

    def _learning(self) -> Metrics:
        trained = [block for block in self._blocks if block.losses]
        if trained and (last := trained[-1]).losses:
            unit = next(filter(None, (facts.loss_unit for facts in self.all(Facts))), "nats")
            yield "loss", Metric(last.losses[-1], unit, "lower")
            if last.loss_scale is not None:
                yield "loss_scale", Metric(last.loss_scale, "factor")
                skipped = sum(block.skipped or 0 for block in trained)
                yield "skipped_steps", Metric(skipped, "steps", "lower")
        scored = [(block.hits, block.work) for block in self.measured if block.hits]
        evaluation = self.last(Evaluation)
        for index, top in enumerate((1, 5)):
            if scored:
                share = sum(correct[index] for correct, _ in scored) / sum(n for _, n in scored)
                yield f"train_top_{top}_accuracy", Metric(share, "fraction", "higher")
            if evaluation and evaluation.loss is None:
                accuracy = (evaluation.top_1, evaluation.top_5)[index]
                yield f"top_{top}_accuracy", Metric(accuracy, "fraction", "higher")
        if evaluation and evaluation.loss is not None:
            yield "eval_loss", Metric(evaluation.loss, "nats", "lower")
            yield "perplexity", Metric(evaluation.perplexity, "unitless", "lower")

    def stop_note(self) -> str | None:
        if not self.stop:
            return None
        from trainmark.timing.stopping import TARGET_MARGIN

        target = f"±{TARGET_MARGIN:.0%}"
        return {
            "precision": f"Stopped on reaching {target}.",
            "max_time": f"Stopped at --max-time, before a steady {target} was certain.",
            "length": "Stopped after the steps or epochs asked for.",
            "target": "Stopped on reaching the target accuracy.",
        }.get(self.stop)


def total_if_known(values: Iterable[float | None]) -> float | None:
    values = list(values)
    return None if None in values else sum(filter(None, values))


def _steps(blocks: list[Block]) -> int:
    return sum(block.steps for block in blocks)


def _rank_totals(rows: list[list[float] | None]) -> list[float]:
    known = [row for row in rows if row]
    return list(map(sum, zip(*known, strict=True))) if len(known) == len(rows) else []
