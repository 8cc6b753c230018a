"""Results from PerfKit's samples, in JSON lines."""

import dataclasses
import hashlib
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple, get_args

from trainmark.core.events import Done, Event, Facts, Failure, Measurement, Note, RunCreated
from trainmark.core.result import Diagnosis, Metric, Options, Result, Status
from trainmark.interop.perfkit import names
from trainmark.results.finalize import finalize
from trainmark.store.decoding import checked

_LAST_TIMESTAMP = 2.5e11  # in the year 9892
_OF_ONE_SAMPLE = {
    "iteration",
    *(
        f"trainmark_{key}"
        for key in ("metric", "value", "unit", "better", "low", "high", "interval")
    ),
}


_READ_ELSEWHERE = ("trainmark_benchmark", "trainmark_status", "error_message")
_PRECISIONS = {theirs: ours for ours, theirs in names.PRECISIONS.items()}

_OURS = {name.theirs: name for name in names.NAMES}
_BENCHMARKS = {"stencil2d": "stencil2d", "hpcg": "hpcg"} | {v: k for k, v in names.TESTS.items()}
_HEADLINES = ("throughput", "throughput_fp64", "throughput_fp32", *names.DIRECTIONS)
_TRAINING = re.compile(r"(Training|Inference|Evaluation) (synthetic|real|unknown) data")
_SLOWEST_LINK = 1.0  # GB/s


class Sample(NamedTuple):
    metric: str
    value: float | None
    unit: str
    timestamp: float
    test: str
    run_uri: str
    sample_uri: str
    is_ours: bool
    metadata: dict[str, str]  # as text, so that both forms of labels give the same
    line: str

    @property
    def shared(self) -> dict[str, str]:
        return {key: text for key, text in self.metadata.items() if key not in _OF_ONE_SAMPLE}


@dataclass
class _Line:
    """One line of the file. Only the figures and the metadata need be of a certain type."""

    metric: Any
    value: float | bool | str | None
    unit: Any
    timestamp: float | str
    test: Any
    run_uri: Any = ""
    sample_uri: Any = ""
    product_name: Any = None
    labels: str | None = None
    metadata: dict[str, Any] | None = None


def _read_samples(lines: Iterable[str]) -> Iterator[Sample]:
    """ValueError names the line. One that is there twice counts once."""
    known_lines = set()
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and line not in known_lines:
            known_lines.add(line)
            try:
                yield _sample(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number} is not a PerfKit sample: {error}") from None


def _sample(line: str) -> Sample:
    record = checked(_Line, json.loads(line))
    value = math.nan if record.value is None else float(record.value)
    if not 0 <= (timestamp := float(record.timestamp)) < _LAST_TIMESTAMP:
        raise ValueError(f"{timestamp} is not a timestamp in seconds")
    found = _expanded(record.labels or "") | (record.metadata or {})
    return Sample(
        str(record.metric),
        value if math.isfinite(value) else None,
        str(record.unit),
        timestamp,
        str(record.test),
        str(record.run_uri),
        str(record.sample_uri),
        record.product_name == names.PRODUCT,
        {key: text for key, item in sorted(found.items()) if (text := str(item)) != "None"},
        line,
    )


def _expanded(labels: str) -> dict[str, Any]:
    if labels and not (labels[0] == labels[-1] == "|"):
        raise ValueError("its labels are not of the form |key:value|")
    return dict(pair.partition(":")[::2] for pair in labels[1:-1].split("|,|") if pair)


def _group_by_run(samples: Iterable[Sample]) -> list[list[Sample]]:
    """One `run_uri` may cover many models, sizes and hosts, which differ in their metadata."""
    runs: dict[object, list[Sample]] = defaultdict(list)
    counts: dict[object, int] = defaultdict(int)
    for sample in samples:
        key = sample.run_uri, sample.test, tuple(sample.shared.items())
        counts[figure := (key, sample.metric, sample.metadata.get("iteration"))] += 1
        runs[key, counts[figure]].append(sample)  # the same figure again is another run's
    return list(runs.values())


def _parse_scalar(text: str | None) -> Any:
    """Undo `str`, for numbers and truth values."""
    if text is None or not re.fullmatch(r"True|False|-?\d{1,18}(\.\d{1,25})?(e[-+]\d{1,3})?", text):
        return text
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _sections_from_metadata(sample: Sample, framework: str | None) -> dict[str, Any]:
    """A Result's `spec`, `machine`, `software`, `settings` and `labels`."""
    found: dict[str, Any] = {name: {} for name in ("machine", "software", "settings", "labels")}
    spec = found["spec"] = {"format": "perfkit", "test": sample.test}
    for key, text in sample.shared.items():
        if key == f"{framework}_version":
            found["software"] |= {"framework": framework, "framework_version": text}
        elif key in names.METADATA_KEYS:
            section, name = names.METADATA_KEYS[key]  # a version such as 2.10 stays text
            is_text = section == "software" or name in ("gpu_driver", "hostname", "data")
            found[section][name] = text if is_text else _parse_scalar(text)
        elif key not in _READ_ELSEWHERE:
            found["labels"][key.removeprefix("label_") if sample.is_ours else key] = text
    # Also where our own runs have them, since they decide which runs are comparable.
    if isinstance(hosts := found["machine"].get("vm_count"), int):
        spec["hosts_count"] = hosts
    if not sample.is_ours and isinstance(cpus := _parse_scalar(sample.shared.get("num_cpus")), int):
        found["machine"]["usable_cores"] = cpus
    if framework:
        spec["framework"] = framework
    if "precision" in spec:
        spec["precision"] = _PRECISIONS.get(spec["precision"], spec["precision"])
    if "gpu_type" in found["machine"]:
        found["machine"]["gpu"] = {"name": str(found["machine"].pop("gpu_type"))}
    if framework == "mxnet":
        _as_other_frameworks(spec)
    return found


def _as_other_frameworks(spec: dict[str, Any]) -> None:
    """MXNet's script names a model's depth apart, and counts the batch of all devices together."""
    if spec.get("model") in ("resnet", "vgg") and "layers" in spec:
        spec["model"] += str(spec["layers"])
    batch, devices = spec.get("batch_size"), spec.get("devices")
    if isinstance(batch, int) and isinstance(devices, int) and devices > 1:
        spec["batch_size"] = batch / devices if batch % devices else batch // devices


def read_perfkit(lines: Iterable[str]) -> Iterator[tuple[Result, list[Sample]]]:
    """Each run, with its samples. ValueError says what is wrong with the file."""
    runs = _group_by_run(_read_samples(lines))
    recognised_uris = {run[0].run_uri for run in runs if any(map(_is_known, run))}
    extras: dict[str, list[Sample]] = defaultdict(list)
    for run in runs:  # such as the harness's own times and facts, which are no run
        if run[0].run_uri in recognised_uris and not any(map(_is_known, run)):
            extras[run[0].run_uri] += run
    unread = {uri: sorted({each.metric for each in own})[:20] for uri, own in extras.items()}
    for run in runs:
        if run[0].run_uri not in recognised_uris or any(map(_is_known, run)):
            yield _result(run, unread.get(run[0].run_uri, [])), run


def _is_known(sample: Sample) -> bool:
    named = sample.metric in _OURS or sample.metric == names.RUN_FAILED
    return named or sample.is_ours or bool(_TRAINING.fullmatch(sample.metric))


def _result(run: list[Sample], unread: list[str]) -> Result:
    first = run[0]
    framework = next((k for k, v in names.FRAMEWORK_TESTS.items() if v == first.test), None)
    benchmark = first.metadata.get("trainmark_benchmark") or (
        "train" if framework else _BENCHMARKS.get(first.test, "perfkit")
    )
    sections = _sections_from_metadata(first, framework)
    if benchmark == "train":
        sections["spec"] = _kind_of_training(run, sections["spec"])
    metrics = _own_metrics(run) if first.is_ours else _metrics(run)
    started = datetime.fromtimestamp(first.timestamp, timezone.utc)
    content = ascii(sorted(ascii(sample[:-1]) for sample in run)).encode()
    digest = hashlib.sha256(content).hexdigest()[:12]
    events: list[Event] = [
        RunCreated(
            id=f"{started:%Y%m%d-%H%M%S}-{started.microsecond // 1000:03d}{digest}",
            started=started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            benchmark=benchmark,
            requested=checked(Options, sections.pop("spec")),
            labels=sections.pop("labels"),
        ),
        checked(Facts, sections),
        *(_measurement(name, metric) for name, metric in metrics.items()),
        _failure(run, metrics.get("throughput")) or Done(),
    ]
    if unread:
        events.append(Note(f"PerfKit's other samples were not read: {', '.join(unread)}."))
    if benchmark in ("stencil2d", "hpcg") and not first.is_ours:
        events.append(Note("PerfKit does not record whether this benchmark's validation passed."))
    return _only_what_was_stated(finalize(events), metrics)


def _measurement(name: str, metric: Metric) -> Measurement:
    interval = None if metric.low is None or metric.high is None else (metric.low, metric.high)
    return Measurement(name, metric.value, metric.unit, metric.better, interval, metric.interval)


def _only_what_was_stated(result: Result, stated: Iterable[str]) -> Result:
    """Samples describe no process, and need not include a throughput."""
    return dataclasses.replace(
        result,
        metrics={name: result.metrics[name] for name in stated},
        repeats=[],
        diagnosis=Diagnosis(),
        notes=[note for note in result.notes if note not in result.diagnosis.findings],
    )


def _kind_of_training(run: list[Sample], spec: dict[str, Any]) -> dict[str, Any]:
    """The metadata have the last word, since PerfKit has one name for every kind."""
    named = next(filter(None, (_TRAINING.fullmatch(each.metric) for each in run)), None)
    if not named:
        return spec
    implied: dict[str, Any] = {"forward_only": named[1] == "Inference"}
    implied |= {"data": None} if named[2] == "synthetic" else {}
    return implied | ({"eval": True} if named[1] == "Evaluation" else {}) | spec


def _failure(run: list[Sample], headline: Metric | None) -> Failure | None:
    facts = run[0].metadata
    if any(sample.metric == names.RUN_FAILED for sample in run):
        status: Any = facts.get("trainmark_status", "failed")
        if status not in get_args(Status):
            raise ValueError(f"{status[:40]!r} is not a run's status")
        return Failure(status, facts.get("error_message") or "PerfKit reports that the run failed.")
    if not headline:
        return None
    if headline.value is None or headline.value <= 0:
        return Failure("invalid", "The throughput is missing, or not positive.")
    is_too_slow = headline.unit == "GB/s" and headline.value < _SLOWEST_LINK
    if is_too_slow and not run[0].is_ours and facts.get("mode") != "range":
        return Failure(
            "invalid", "No GPU link is this slow. PerfKit may have labelled a GB/s value as MB/s."
        )
    return None


def _own_metrics(run: list[Sample]) -> dict[str, Metric]:
    metrics = {}
    for sample in [sample for sample in run if "trainmark_metric" in sample.metadata]:
        marked = (key for key in sample.metadata if key.startswith("trainmark_"))
        own = {key.removeprefix("trainmark_"): sample.metadata[key] for key in marked}
        value = sample.value
        if "value" in own and value is not None:
            value *= names.UNITS.get(sample.unit, ("", 1.0))[1]
            value = (
                _parse_scalar(own["value"]) if math.isclose(value, float(own["value"])) else value
            )
        details = {
            key: _parse_scalar(own.get(key)) for key in ("better", "low", "high", "interval")
        }
        details |= {"value": value, "unit": own.get("unit", sample.unit)}
        metrics[own["metric"]] = checked(Metric, details)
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
