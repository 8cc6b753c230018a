"""A Result from the events of one or more processes."""

import dataclasses
import itertools
import statistics
from collections import defaultdict
from typing import Any

from trainmark.core.events import REFUSED, Event
from trainmark.core.result import Metric, Result
from trainmark.results.monitors import efficiency, summarise
from trainmark.results.process import Process

_SECTIONS = ("spec", "machine", "software", "settings", "data", "model", "source")
_SUMMED = (
    *("samples", "seconds", "steps", "warmup_steps", "skipped_steps"),
    *("cpu_time", "cpu_energy", "gpu_energy"),
)
_LARGEST = ("peak_memory", "gpu_peak_memory")
_EVALUATION_KEYS = ("repeat", "step", "epoch", "top_1", "top_5", "examples", "seconds")


def build_result(blank: Result, events: list[Event]) -> Result:
    """Fill in `blank`, which holds the id and the request."""
    sections: dict[str, Any] = {name: dict(getattr(blank, name)) for name in _SECTIONS}
    by_repeat = defaultdict(list)
    for event in events:
        by_repeat[event["repeat"]].append(event)
        for name in _SECTIONS if event["event"] == "facts" else ():
            sections[name] |= event.get(name, {})
    if blank.benchmark != "watch":  # whose spec gains what its output tells
        sections["spec"] = {key: sections["spec"][key] for key in blank.requested}
    processes = [Process(own) for own in by_repeat.values()] or [Process([])]
    status, error = next((p.failure for p in processes if p.failure), ("ok", None))
    each = [process.metrics() for process in processes]
    if len(each) == 1 and processes[0].stop and "warmup_steps" in each[0]:
        sections["spec"]["warmup"] = each[0]["warmup_steps"].value
    metrics = each[0] if len(each) == 1 else _across_processes(each, status == "ok")
    metrics |= {
        name: _scaled(metrics["throughput"], factor)
        for name, factor in processes[0].multiples.items()
    }
    for name, factor in processes[0].shares.items():
        share = _scaled(metrics["throughput"], factor) if factor else Metric(None, "", "higher")
        metrics[name] = dataclasses.replace(share, unit="fraction")
    ranks = _ranks(processes)
    if ranks and ranks[0]["step_time"]:
        # Ranks that wait for each other all take as long; the slowest is the one that waits least.
        known = ranks[0]["compute_time"] or sections["spec"].get("strategy") == "independent"
        slowest = max(ranks, key=lambda rank: rank["compute_time"] or rank["step_time"])
        metrics["slowest_rank"] = Metric(slowest["rank"] if known else None, "rank")
    notes = [note for process in processes if (note := process.stop_note())]
    notes += [event["text"] for event in events if event["event"] == "note"]
    spans = [process.spans() for process in processes]
    phases: dict[str, float] = defaultdict(float)
    for span in itertools.chain(*spans):
        phases[span.phase] += span.end - span.start
    monitors = summarise(zip((process.series for process in processes), spans, strict=True))
    # Only this host was monitored, while the rate is the whole job's.
    is_whole_job = sections["spec"].get("hosts_count", 1) == 1
    if is_whole_job and (found := efficiency(monitors, metrics["throughput"])):
        metrics["samples_per_joule"] = found[0]
        notes.append(found[1])
    outcome: dict[str, Any] = {"status": "failed" if status == REFUSED else status, "error": error}
    return dataclasses.replace(
        blank,
        **sections,
        **outcome,
        exit_status=processes[-1].exit_status,
        metrics=metrics,
        phases=dict(phases),
        monitors=monitors,
        repeats=[
            {"stop": process.stop} | {name: metric.value for name, metric in own.items()}
            for process, own in zip(processes, each, strict=True)
        ],
        ranks=ranks,
        evaluations=[
            {key: event[key] for key in _EVALUATION_KEYS}
            for event in events
            if event["event"] == "evaluation"
        ],
        notes=list(dict.fromkeys(notes)),
    )


def _scaled(metric: Metric, factor: float) -> Metric:
    value, low, high = (each and each * factor for each in (metric.value, metric.low, metric.high))
    return dataclasses.replace(metric, value=value, low=low, high=high)


def _ranks(processes: list[Process]) -> list[Event]:
    """Each rank's times, as means over the repeats that have them."""
    ranks = processes[0].ranks()
    for rank in ranks:
        for key in ("step_time", "compute_time"):
            known = [own[rank["rank"]][key] for process in processes if (own := process.ranks())]
            rank[key] = statistics.mean(known) if all(known) else None
    return ranks


def _across_processes(each: list[dict[str, Metric]], whole: bool) -> dict[str, Metric]:
    combined: dict[str, Metric] = {}
    for name, first in {name: m for own in reversed(each) for name, m in own.items()}.items():
        values = [value for own in each if name in own and (value := own[name].value) is not None]
        # A mean of only the processes that reached a target would flatter it.
        known = values and (len(values) == len(each) or not whole)
        combined[name] = Metric(
            _combined(name, values) if known else None, first.unit, first.better
        )
    rates = [rate for own in each if (rate := own["throughput"].value)]
    if rates and (len(rates) == len(each) or not whole):
        rate = _pooled_rate([own for own in each if own["throughput"].value])
        unit = next(own["throughput"].unit for own in each if own["throughput"].value)
        throughput = Metric(rate, unit, "higher")
        if len(rates) > 1:
            from trainmark.timing.intervals import between_runs_factor  # late: it loads NumPy

            factor = between_runs_factor(rates)
            bounds: Any = {"low": rate / factor, "high": rate * factor, "interval": "between_runs"}
            throughput = dataclasses.replace(throughput, **bounds)
        combined["throughput"] = throughput
    return combined


def _combined(name: str, values: list[float]) -> float:
    if name in _SUMMED:
        return sum(values)
    if name in _LARGEST or name.endswith("_max"):
        return max(values)
    return min(values) if name.endswith("_min") else statistics.mean(values)


def _pooled_rate(each: list[dict[str, Metric]]) -> float:
    """Total work over total time. Where logs state only a rate, each did the same work."""
    stated = [own["samples"].value if "samples" in own else None for own in each]
    work = [amount for amount in stated if amount] if all(stated) else [1.0] * len(each)
    return statistics.harmonic_mean([own["throughput"].value or 0.0 for own in each], work)


def priced(result: Result, price_per_hour: float | None) -> Result:
    """Bytes and operations are no samples, so a benchmark of those gets no cost."""
    rate = result.metrics["throughput"]
    counted = rate.unit.removesuffix("/s")
    if price_per_hour is None or counted == rate.unit or not counted.islower():
        return result
    # Under another launcher each task counts as a host, and several may share a machine.
    machines = result.spec.get("hosts_count", 1) / result.spec.get("local_size", 1)
    per_second = price_per_hour * machines / 3600
    value, low, high = (
        1e6 * per_second / each if each and result.status == "ok" else None
        for each in (rate.value, rate.high, rate.low)
    )
    interval = rate.interval if low else None
    cost = Metric(value, f"per million {counted}", "lower", low, high, interval)
    return dataclasses.replace(result, metrics=result.metrics | {"cost_per_million_samples": cost})
