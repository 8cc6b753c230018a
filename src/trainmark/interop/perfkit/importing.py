"""Results from PerfKit's samples."""

import hashlib
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import Any

from trainmark.core.result import Metric, Result
from trainmark.interop.perfkit import names as names
from trainmark.interop.perfkit.facts import sort_metadata, typed
from trainmark.interop.perfkit.samples import Sample, group, read_samples

_OURS = {name.theirs: name for name in names.NAMES}
_BENCHMARKS = {"stencil2d": "stencil2d", "hpcg": "hpcg"} | {v: k for k, v in names.TESTS.items()}
_HEADLINES = ("throughput", "throughput_fp64", "throughput_fp32", *names.DIRECTIONS)
_TRAINING = re.compile(r"(Training|Inference|Evaluation) (synthetic|real|unknown) data")
_SLOWEST_LINK = 1.0  # GB/s


def read_perfkit(lines: Iterable[str]) -> Iterator[tuple[Result, list[Sample]]]:
    """Each run, with its samples. ValueError says what is wrong with the file."""
    runs = group(read_samples(lines))
    judged = {run[0].run_uri for run in runs if any(map(_is_known, run))}
    extras: dict[str, list[Sample]] = defaultdict(list)
    for run in runs:  # such as the harness's own times and facts, which are no run
        if run[0].run_uri in judged and not any(map(_is_known, run)):
            extras[run[0].run_uri] += run
    passed_over = {uri: sorted({each.metric for each in own})[:20] for uri, own in extras.items()}
    for run in runs:
        if run[0].run_uri not in judged or any(map(_is_known, run)):
            yield _result(run, passed_over.get(run[0].run_uri, [])), run


def _is_known(sample: Sample) -> bool:
    named = sample.metric in _OURS or sample.metric == names.RUN_FAILED
    return named or sample.is_ours or bool(_TRAINING.fullmatch(sample.metric))


def _result(run: list[Sample], passed_over: list[str]) -> Result:
    first = run[0]
    framework = next((k for k, v in names.FRAMEWORK_TESTS.items() if v == first.test), None)
    benchmark = first.metadata.get("trainmark_benchmark") or (
        "train" if framework else _BENCHMARKS.get(first.test, "perfkit")
    )
    sections = sort_metadata(first, framework)
    if benchmark == "train":
        sections["spec"] = _kind_of_training(run, sections["spec"])
    metrics = _own_metrics(run) if first.is_ours else _metrics(run)
    notes = [f"PerfKit's other samples were not read: {', '.join(passed_over)}."] * bool(
        passed_over
    )
    if benchmark in ("stencil2d", "hpcg") and not first.is_ours:
        notes.append("PerfKit does not look at this benchmark's own check of its answers.")
    started = datetime.fromtimestamp(first.timestamp, timezone.utc)
    content = ascii(sorted(ascii(sample[:-1]) for sample in run)).encode()
    digest = hashlib.sha256(content).hexdigest()[:12]
    return Result(
        id=f"{started:%Y%m%d-%H%M%S}-{started.microsecond // 1000:03d}{digest}",
        started=started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        benchmark=benchmark,
        **_outcome(run, metrics),
        **sections,
        requested=sections["spec"],
        metrics=metrics,
        notes=notes,
    )


def _kind_of_training(run: list[Sample], spec: dict[str, Any]) -> dict[str, Any]:
    """The metadata have the last word, since PerfKit has one name for every kind."""
    named = next(filter(None, (_TRAINING.fullmatch(each.metric) for each in run)), None)
    if not named:
        return spec
    told: dict[str, Any] = {"forward_only": named[1] == "Inference"}
    told |= {"data": None} if named[2] == "synthetic" else {}
    return told | ({"eval": True} if named[1] == "Evaluation" else {}) | spec


def _outcome(run: list[Sample], metrics: dict[str, Metric]) -> dict[str, Any]:
    facts, headline = run[0].metadata, metrics.get("throughput")
    if any(sample.metric == names.RUN_FAILED for sample in run):
        error = facts.get("error_message") or "PerfKit reports that the run failed."
        return {"status": facts.get("trainmark_status", "failed"), "error": error}
    if not headline:
        return {"status": "ok"}
    if headline.value is None or headline.value <= 0:
        return {"status": "invalid", "error": "The figure is missing, or not positive."}
    if run[0].is_ours:
        return {"status": "ok"}
    if headline.unit == "GB/s" and headline.value < _SLOWEST_LINK and facts.get("mode") != "range":
        error = "No GPU's link is this slow. PerfKit writes MB/s even where it has read GB/s."
        return {"status": "invalid", "error": error}
    return {"status": "ok"}


def _own_metrics(run: list[Sample]) -> dict[str, Metric]:
    metrics = {}
    for sample in [sample for sample in run if "trainmark_metric" in sample.metadata]:
        marked = (key for key in sample.metadata if key.startswith("trainmark_"))
        own = {key.removeprefix("trainmark_"): sample.metadata[key] for key in marked}
        value = sample.value
        if "value" in own and value is not None:
            value *= names.UNITS.get(sample.unit, ("", 1.0))[1]
            value = typed(own["value"]) if math.isclose(value, float(own["value"])) else value
        details: Any = {key: typed(own.get(key)) for key in ("better", "low", "high", "interval")}
        metrics[own["metric"]] = Metric(value, own.get("unit", sample.unit), **details)
    return metrics


def _metrics(run: list[Sample]) -> dict[str, Metric]:
    by_name = defaultdict(list)
    for sample in run:
        by_name[sample.metric].append(sample)
    metrics = {}
    for theirs, samples in by_name.items():
        name, better = theirs, None
        if known := _OURS.get(theirs):
            name, better = known.ours, known.better
        elif _TRAINING.fullmatch(theirs):
            name, better = "throughput", "higher"
        unit, size = names.UNITS.get(samples[0].unit, (samples[0].unit, 1.0))
        # PerfKit writes 0.0 for a figure that it does not have.
        values = [s.value for s in samples if s.value is not None and (s.value > 0 or not better)]
        mean: Any = statistics.harmonic_mean if better else statistics.fmean
        whole = len(values) == len(samples)
        metrics[name] = Metric(mean(values) * size if whole else None, unit, better)
    metrics.pop(names.RUN_FAILED, None)
    headlines = [*_HEADLINES, *(f"{direction}_mean" for direction in names.DIRECTIONS)]
    headline = next((metrics[name] for name in headlines if name in metrics), None)
    return {"throughput": headline} | metrics if headline else metrics
