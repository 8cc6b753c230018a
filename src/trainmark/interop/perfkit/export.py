"""Results as PerfKit Benchmarker's samples, in JSON lines and in CSV."""

import getpass
import json
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import IO, Any

from trainmark.core.result import Metric, Result
from trainmark.interop.perfkit import names as names
from trainmark.interop.perfkit.metadata import Facts, metadata
from trainmark.interop.tables import write_table
from trainmark.store import naming_damage

_THEIRS = {(name.benchmark, name.ours): name for name in names.NAMES}
_IMAGE_UNITS = {"tensorflow": "images/sec", "mxnet": "samples/sec"}
_DETAILS = ("unit", "better", "low", "high", "interval")


def write_lines(out: IO[str], results: Sequence[Result]) -> None:
    for result in results:
        shared, samples = _samples(result)
        labels = _labels(shared)
        for sample, own in samples:
            ordered = (text for _, text in sorted((labels | _labels(own)).items()))
            out.write(json.dumps(sample | {"labels": ",".join(ordered)}) + "\n")


def write_csv(out: IO[str], results: Sequence[Result]) -> None:
    def rows() -> Iterator[Facts]:
        for shared, samples in map(_samples, results):
            yield from (shared | own | sample for sample, own in samples)

    write_table(out, rows, names.FIXED_KEYS)


def _labels(facts: Facts) -> dict[str, str]:
    """The form has no escapes, so look-alikes stand in for what would end a key or a value."""
    pairs = {key: f"{key.replace(':', ';')}:{value}" for key, value in facts.items()}
    return {key: f"|{pair.replace('|', '¦')}|" for key, pair in pairs.items()}


def _samples(result: Result) -> tuple[Facts, list[tuple[Facts, Facts]]]:
    """The run's metadata, and each sample with the metadata that is its alone."""
    with naming_damage(result):
        return metadata(result), list(_own_samples(result))


def _own_samples(result: Result) -> Iterator[tuple[Facts, Facts]]:
    run = {
        "timestamp": datetime.fromisoformat(result.started.replace("Z", "+00:00")).timestamp(),
        "test": _test(result),
        "product_name": names.PRODUCT,
        "official": False,
        "owner": getpass.getuser(),
        "run_uri": result.id,
    }
    for metric, value, unit, own in _figures(result):
        sample_uri = uuid.uuid5(uuid.NAMESPACE_OID, ascii((result.id, metric)))
        figure = {"metric": metric, "value": float(value), "unit": unit}
        yield figure | run | {"sample_uri": str(sample_uri)}, own


def _test(result: Result) -> str:
    if "test" in result.spec:  # it was read from PerfKit's file
        return str(result.spec["test"])
    if result.benchmark == "train":
        return names.FRAMEWORK_TESTS.get(result.spec.get("framework", ""), "train")
    if result.benchmark == "bandwidth" and result.spec.get("device") == "cpu":
        return "bandwidth"
    return names.TESTS.get(result.benchmark, result.benchmark)


def _figures(result: Result) -> Iterator[tuple[str, float, str, Facts]]:
    if result.status != "ok":  # a sample has no status, so its figures would pass for good ones
        why = {"trainmark_status": result.status, "error_message": result.error or ""}
        yield names.RUN_FAILED, 1, names.RUN_FAILED, why
        return
    for name, metric in result.metrics.items():
        if metric.value is not None:
            own = {key: getattr(metric, key) for key in _DETAILS} | {"metric": name}
            theirs, value, unit = _translated(result, name, metric, metric.value)
            if repr(float(value)) != repr(metric.value):  # safe from rounding, and still whole
                own["value"] = metric.value
            yield (
                theirs,
                value,
                unit,
                {f"trainmark_{k}": v for k, v in own.items() if v is not None},
            )


def _translated(result: Result, name: str, metric: Metric, value: float) -> tuple[str, float, str]:
    if result.benchmark == "stencil2d" and f"{name}_median" in result.metrics:
        return name, value, metric.unit  # a log's figure is the median, but ours is not
    plain = name.removesuffix("_median") if result.benchmark == "stencil2d" else name
    if known := _THEIRS.get((result.benchmark, plain)):
        ours, size = names.UNITS[known.unit]
        return known.theirs, value / size if metric.unit == ours else value, known.unit
    if (result.benchmark, name) != ("train", "throughput"):
        return name, value, metric.unit
    unit = metric.unit + "ec"
    if (
        unit in ("images/sec", "samples/sec", "examples/sec")
        and result.spec.get("framework") in _IMAGE_UNITS
    ):
        unit = _IMAGE_UNITS[result.spec["framework"]]
    return _training_metric(result.spec), value, unit


def _training_metric(spec: dict[str, Any]) -> str:
    """PerfKit calls them all `Training synthetic data`."""
    mode = (
        "Evaluation"
        if spec.get("eval")
        else "Inference"
        if spec.get("forward_only")
        else "Training"
    )
    data = "unknown" if "data" not in spec else "real" if spec["data"] else "synthetic"
    return f"{mode} {data} data"
