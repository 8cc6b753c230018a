"""`finalize`: the one way from events to a Result, whoever reported them."""

import dataclasses
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.core.events import (
    Evaluation,
    Event,
    Facts,
    MonitorSeries,
    Note,
    Price,
    Resolved,
    ResourceUsage,
    RunCreated,
    of_type,
)
from trainmark.core.result import (
    DataInfo,
    EvaluationInfo,
    Machine,
    Metric,
    ModelInfo,
    Options,
    RankInfo,
    Repeat,
    Result,
    Settings,
    Software,
    Source,
)
from trainmark.diagnosis import diagnose
from trainmark.results.monitors import efficiency, summarise
from trainmark.results.process import Process, processes_of

_SUMMED = (
    *("samples", "seconds", "steps", "warmup_steps", "skipped_steps"),
    *("cpu_time", "cpu_energy", "gpu_energy"),
)
_LARGEST = ("peak_memory", "gpu_peak_memory")


@dataclass(frozen=True)
class MergedFacts:
    spec: Options
    machine: Machine
    software: Software
    settings: Settings
    data: DataInfo
    model: ModelInfo
    source: Source


def merged_facts(events: Iterable[Event]) -> MergedFacts:
    """Later facts replace earlier ones."""
    facts = of_type(Facts, events)
    sections: dict[str, Any] = {}
    for section in dataclasses.fields(MergedFacts):
        parts = (getattr(each, section.name) or {} for each in facts)
        kind: Any = section.type
        sections[section.name] = kind.of({key: v for part in parts for key, v in part.items()})
    return MergedFacts(**sections)


def finalize(events: Sequence[Event]) -> Result:
    """The events begin with RunCreated. Those of a run that is under way give `incomplete`."""
    (created,) = of_type(RunCreated, events)
    processes, facts = processes_of(events), merged_facts(events)
    failure = next(filter(None, (process.failure for process in processes)), None)
    each = [process.metrics() for process in processes]
    spec = created.requested.merged(facts.spec)
    for resolved in of_type(Resolved, events):
        spec = spec.merged(resolved.options)
    if len(each) == 1 and processes[0].stop and "warmup_steps" in each[0]:
        spec = spec.merged({"warmup": each[0]["warmup_steps"].value})

    ranks, spans = _ranks(processes), [process.spans() for process in processes]
    metrics = each[0] if len(each) == 1 else _across_processes(each, whole=not failure)
    metrics = metrics | _derived(metrics["throughput"], processes[0], ranks, spec)
    notes = [note for process in processes if (note := process.stop_note())]
    notes += [note.text for note in of_type(Note, events)]
    monitors = summarise(zip((p.all(MonitorSeries) for p in processes), spans, strict=True))
    # Only this host was monitored, while the rate is the whole job's.
    if spec.hosts_count in (None, 1) and (found := efficiency(monitors, metrics["throughput"])):
        metrics["samples_per_joule"] = found[0]
        notes.append(found[1])
    each = [dict(metrics)] if len(each) == 1 else each
    for price in of_type(Price, events):
        metrics |= _cost(metrics["throughput"], price, is_valid=not failure)
    phases: dict[str, float] = defaultdict(float)
    for span in itertools.chain(*spans):
        phases[span.phase] += span.end - span.start
    usage = processes[-1].last(ResourceUsage)

    result = Result(
        id=created.id,
        started=created.started,
        invocation=created.invocation,
        suite=created.suite,
        benchmark=created.benchmark,
        status="ok" if not failure else "failed" if failure.status == "refused" else failure.status,
        error=failure.message if failure else None,
        exit_status=usage.status if usage else None,
        requested=created.requested,
        labels=created.labels,
        metrics=metrics,
        repeats=[
            Repeat.of({"stop": process.stop} | {name: m.value for name, m in own.items()})
            for process, own in zip(processes, each, strict=True)
        ],
        ranks=ranks,
        evaluations=[
            EvaluationInfo.of({name: getattr(e, name) for name in EvaluationInfo.declared_fields})
            for e in of_type(Evaluation, events)
        ],
        phases=dict(phases),
        monitors=monitors,
        **vars(dataclasses.replace(facts, spec=spec)),
    )
    diagnosis = diagnose(result, processes)
    notes = [note for note in dict.fromkeys(notes) if note not in diagnosis.findings]
    return dataclasses.replace(result, diagnosis=diagnosis, notes=notes + diagnosis.findings)


def _derived(
    rate: Metric, process: Process, ranks: list[RankInfo], spec: Options
) -> dict[str, Metric]:
    metrics = {name: _scaled(rate, factor) for name, factor in process.work.multiples.items()}
    for name, factor in process.shares.items():
        share = _scaled(rate, factor) if factor else Metric(None, "", "higher")
        metrics[name] = dataclasses.replace(share, unit="fraction")
    if ranks and ranks[0].step_time:
        # Ranks that wait for each other all take as long; the slowest is the one that waits least.
        is_known = ranks[0].compute_time or spec.get("strategy") == "independent"
        slowest = max(ranks, key=lambda rank: rank.compute_time or rank.step_time or 0)
        metrics["slowest_rank"] = Metric(slowest.rank if is_known else None, "rank")
    return metrics


def _scaled(metric: Metric, factor: float) -> Metric:
    value, low, high = (each and each * factor for each in (metric.value, metric.low, metric.high))
    return dataclasses.replace(metric, value=value, low=low, high=high)


def _cost(rate: Metric, price: Price, is_valid: bool) -> dict[str, Metric]:
    """Bytes and operations are no samples, so a benchmark of those gets no cost."""
    counted = rate.unit.removesuffix("/s")
    if counted == rate.unit or not counted.islower():
        return {}
    value, low, high = (
        1e6 * price.per_hour / 3600 / each if each and is_valid else None
        for each in (rate.value, rate.high, rate.low)
    )
    interval = rate.interval if low else None
    cost = Metric(value, f"per million {counted}", "lower", low, high, interval)
    return {"cost_per_million_samples": cost}


def _ranks(processes: list[Process]) -> list[RankInfo]:
    """Each rank's times, as means over the repeats that have them."""

    def mean(times: list[float | None]) -> float | None:
        return statistics.mean(filter(None, times)) if all(times) else None

    by_rank = zip(*filter(None, (process.ranks() for process in processes)), strict=True)
    return [
        own[0].merged(
            RankInfo(
                step_time=mean([each.step_time for each in own]),
                compute_time=mean([each.compute_time for each in own]),
            )
        )
        for own in by_rank
    ]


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
            from trainmark.timing.intervals import between_runs_factor  # it loads NumPy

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
