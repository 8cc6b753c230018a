"""What one process measured, worked out from its events."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainmark.core.events import UNFINISHED, Event
from trainmark.core.result import Metric
from trainmark.results.monitors import Span, find_spans, summarise, usage_metrics

# NumPy and the meter load only for blocks: they would add a third to the time of `watch -- true`.
if TYPE_CHECKING:
    from trainmark.timing.meter import Reading


class Process:
    def __init__(self, events: list[Event]) -> None:
        self._events: dict[str, list[Event]] = defaultdict(list)
        for event in events:
            self._events[event["event"]].append(event)
        self._blocks = self._events["block"]
        self.reading = self._read()
        cut = self.reading.warmup_blocks if self.reading else len(self._blocks)
        self._warmup, self._measured = self._blocks[:cut], self._blocks[cut:]
        self.unit = self._last("work").get("unit", "samples")
        self.multiples = self._last("work").get("multiples", {})
        self.shares = self._last("shares").get("factors", {})
        self.stop = self._last("stop").get("reason")
        self.series = self._events["series"]
        self.exit_status: int | None = self._last("exit").get("status")
        self._timed = not any(e.get("from_log") for e in self._blocks + self._events["evaluation"])

    def _last(self, kind: str) -> Event:
        return self._events[kind][-1] if self._events[kind] else {}

    def _read(self) -> "Reading | None":
        if not self._blocks:
            return None
        from trainmark.timing.meter import Meter

        meter, cut, left = Meter(), 0, self._last("stop").get("warmup_steps")
        for block in self._blocks:
            meter.add(block["work"], block["seconds"], block["phase"])
            if left is not None and block["steps"] <= left:
                cut, left = cut + 1, left - block["steps"]
            elif left is not None:
                left = -1
        return meter.read(None if left is None else cut)

    @property
    def failure(self) -> tuple[str, str] | None:
        """The status and its cause, unless all went well. The first failure is the real one."""
        if failures := self._events["failure"]:
            return failures[0]["status"], failures[0]["message"]
        if not self._events["done"]:
            return "incomplete", UNFINISHED
        skipped, steps = _total(self._measured, "skipped"), _total(self._measured, "steps")
        if skipped > steps / 2:
            return (
                "invalid",
                f"fp16 gradients overflowed in {skipped:,} of {steps:,} timed steps.",
            )
        return None

    def metrics(self) -> dict[str, Metric]:
        found = dict(self._speed()) | dict(self._start_up()) | dict(self._learning())
        found |= dict(self._teamwork())
        for event in self._events["metric"]:
            low, high = event.get("interval") or (None, None)
            found[event["name"]] = Metric(
                event["value"],
                event["unit"],
                event["better"],
                low,
                high,
                "within_run" if low else None,
            )
        if (start := self._last("start")) and (end := self._last("ended")):
            found["wall_time"] = Metric(end["time"] - start["time"], "s", "lower")
        return found | dict(usage_metrics(summarise([(self.series, [])]), self._last("exit")))

    def spans(self) -> list[Span]:
        """Its phases, as far as they are known."""
        start, end = self._last("start"), self._last("ended")
        if not (start and end and self._timed):
            return []
        # Where evaluating is what is measured, its blocks have no step times.
        trains = all("step_ns" in block for block in self._blocks)
        marked = self._events["phase"] + (self._events["evaluation"] if trains else [])
        return find_spans(start["time"], end["time"], self._warmup, self._measured, marked)

    def _speed(self) -> Iterator[tuple[str, Metric]]:
        reading, unit, blocks = self.reading, f"{self.unit}/s", self._measured
        if not reading:
            yield "throughput", Metric(None, unit, "higher")
            return
        import numpy as np

        low, high = reading.interval or (None, None)
        throughput = Metric(reading.rate, unit, "higher", low, high, "within_run" if low else None)
        yield "throughput", throughput
        yield (
            "samples",
            Metric(int(reading.work) if reading.work.is_integer() else reading.work, self.unit),
        )
        yield "step_time_mean", Metric(reading.seconds / _total(blocks, "steps"), "s", "lower")
        yield "seconds", Metric(reading.seconds, "s")
        yield "steps", Metric(_total(blocks, "steps"), "steps")
        yield "warmup_steps", Metric(_total(self._warmup, "steps"), "steps")
        times = [lap for block in blocks for lap in block.get("step_ns", [])]
        whole = len(times) == _total(blocks, "steps")
        for name, share in (("median", 0.5), ("p99", 0.99)):
            value = float(np.quantile(times, share)) / 1e9 if whole else None
            yield f"step_time_{name}", Metric(value, "s", "lower")
        if all("input_wait" in block for block in blocks):
            yield (
                "input_wait",
                Metric(_total(blocks, "input_wait") / reading.seconds, "fraction", "lower"),
            )

    def ranks(self) -> list[Event]:
        """Where each rank ran, its mean step time, and that less its waits for communication."""
        steps, totals = _total(self._measured, "steps"), self._rank_totals("rank_seconds")
        waits = self._rank_totals("communication")
        return [
            place
            | {
                "step_time": totals[rank] / steps if totals else None,
                "compute_time": (totals[rank] - waits[rank]) / steps if totals and waits else None,
            }
            for rank, place in enumerate(self._last("ranks").get("ranks", []))
        ]

    def _rank_totals(self, key: str) -> list[float]:
        rows = [block[key] for block in self._measured if key in block]
        return list(map(sum, zip(*rows, strict=True))) if len(rows) == len(self._measured) else []

    def _teamwork(self) -> Iterator[tuple[str, Metric]]:
        if self.reading and (waits := self._rank_totals("communication")):
            share = statistics.fmean(waits) / self.reading.seconds
            yield "exposed_communication", Metric(share, "fraction", "lower")

    def _start_up(self) -> Iterator[tuple[str, Metric]]:
        first = next((block for block in self._blocks if block["steps"]), None)
        if first and self._events["start"] and self._timed:
            yield (
                "time_to_first_step",
                Metric(first["time"] - self._last("start")["time"], "s", "lower"),
            )
        if not self.reading:
            return
        from trainmark.timing.meter import COMPILE

        compiling = [block for block in self._warmup if block["phase"] == COMPILE]
        if _total(compiling, "steps"):
            extra = _total(compiling, "seconds") - _total(compiling, "work") / self.reading.rate
            yield "compile_time", Metric(max(extra, 0.0), "s", "lower")

    def _learning(self) -> Iterator[tuple[str, Metric]]:
        trained = [block for block in self._blocks if "losses" in block]
        if trained:
            units = (event["loss_unit"] for event in self._events["facts"] if "loss_unit" in event)
            yield "loss", Metric(trained[-1]["losses"][-1], next(units, "nats"), "lower")
        if trained and "loss_scale" in trained[-1]:
            yield "loss_scale", Metric(trained[-1]["loss_scale"], "factor")
            yield "skipped_steps", Metric(_total(trained, "skipped"), "steps", "lower")
        scored = [block for block in self._measured if "hits" in block]
        for index, top in enumerate((1, 5)):
            if scored:
                share = sum(block["hits"][index] for block in scored) / _total(scored, "work")
                yield f"train_top_{top}_accuracy", Metric(share, "fraction", "higher")
            if evaluation := self._last("evaluation"):
                yield f"top_{top}_accuracy", Metric(evaluation[f"top_{top}"], "fraction", "higher")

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


def _total(blocks: list[Event], key: str) -> float:
    total: float = sum(block.get(key, 0) for block in blocks)
    return total
