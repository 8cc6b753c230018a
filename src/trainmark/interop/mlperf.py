"""MLPerf's log of a training run, written from its events with their own times."""

import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.events import Evaluation, Event, ProcessStarted, Work, of_type
from trainmark.core.files import replacing
from trainmark.core.result import Result
from trainmark.spec.notation import span_steps, whole_steps

# MLPerf's names stand for one network on one dataset: `resnet` is ResNet-50 v1.5 on ImageNet.
_BENCHMARKS = {("resnet50", "imagenet"): "resnet", ("torchvision:resnet50", "imagenet"): "resnet"}


class Line(NamedTuple):
    time: float
    kind: str  # the logger's method: start, end or event
    key: str
    value: Any = None
    metadata: dict[str, Any] | None = None


def require_mlperf_logging() -> None:
    if not importlib.util.find_spec("mlperf_logging"):
        raise UsageError("--mlperf-log needs mlperf-logging. Run `pip install mlperf-logging`.")


def write_mlperf_log(path: Path, result: Result, events: list[Event]) -> None:
    from mlperf_logging.mllog.mllog import MLLogger

    with replacing(path) as partial:
        logger, handler = logging.Logger("mlperf"), logging.FileHandler(partial)
        logger.addHandler(handler)
        log = MLLogger(logger)
        for time, kind, key, value, metadata in _lines(result, events):
            getattr(log, kind)(key=key, value=value, metadata=metadata, time_ms=int(time * 1000))
        handler.close()


def _lines(result: Result, events: list[Event]) -> Iterator[Line]:
    started, ready = of_type(ProcessStarted, events)[0], of_type(Work, events)[0]
    yield Line(started.time, "event", "cache_clear", result.spec["cold"])
    yield Line(started.time, "start", "init_start")
    for key, value in _settings(result).items():
        yield Line(ready.time, "event", key, value)
    yield Line(ready.time, "end", "init_stop")
    yield Line(ready.time, "start", "run_start")
    time, epoch = ready.time, 0 if ready.epoch is None else ready.epoch
    for evaluation in of_type(Evaluation, events):
        block, at = {"first_epoch_num": epoch + 1}, {"epoch_num": evaluation.epoch}
        assert evaluation.epoch is not None  # --mlperf-log needs data, which has epochs
        count = {"epoch_count": evaluation.epoch - epoch}
        yield Line(time, "start", "block_start", None, block | count)
        time, epoch = evaluation.time, evaluation.epoch
        yield Line(time - evaluation.seconds, "start", "eval_start", None, at)
        yield Line(time, "event", "eval_accuracy", evaluation.top_1, at)
        yield Line(time, "end", "eval_stop", None, at)
        yield Line(time, "end", "block_stop", None, block)
    reached = result.status == "ok" and result.value("time_to_accuracy") is not None
    end = time if reached else max(event.time for event in events)
    yield Line(end, "end", "run_stop", None, {"status": "success" if reached else "aborted"})


def _settings(result: Result) -> dict[str, Any]:
    spec, machine, data = result.spec, result.machine, result.data
    assert isinstance(spec.devices, int)  # the worker has resolved these
    assert spec.batch_size
    assert data.examples
    workers = spec.devices * (spec.hosts_count or 1)
    batch = spec.batch_size * spec["accumulate"] * workers // spec.get("tensor_parallel", 1)
    device = (machine.gpu and machine.gpu.name) or machine.cpu_model
    name = "sgd" if spec["optimizer"] == "momentum" else spec["optimizer"]
    settings = {
        "submission_benchmark": _BENCHMARKS.get((spec.model or "", spec["dataset"])),
        "submission_org": spec["mlperf_org"],
        "submission_division": spec["mlperf_division"],
        "submission_status": spec["mlperf_status"],
        "submission_platform": f"{workers} x {device}",
        "model_name": spec.model,
        "seed": spec["seed"],
        "train_samples": data.examples,
        "eval_samples": data.eval_examples,
        "global_batch_size": batch,
        "gradient_accumulation_steps": spec["accumulate"],
        "model_bn_span": spec.batch_size,
        "opt_name": name,
    }
    per_epoch = data.examples / batch
    warmup = whole_steps(span_steps(spec["lr_warmup"], per_epoch)) if spec["lr_warmup"] else 0
    own = {"base_learning_rate": spec["learning_rate"], "weight_decay": spec["weight_decay"]}
    if name in ("sgd", "lars"):
        own["momentum"] = 0.0 if spec["optimizer"] == "sgd" else spec["momentum"]
    if spec["schedule"] == "polynomial":
        own["end_learning_rate"] = spec["lr_final"]
        own["learning_rate_decay_poly_power"] = spec["lr_power"]
        own["learning_rate_decay_steps"] = (
            whole_steps(span_steps(spec["lr_period"], per_epoch)) - warmup
        )
    if name == "lars":
        settings["lars_epsilon"] = spec["epsilon"]
    prefix = "lars_opt" if name == "lars" else "opt"
    settings[f"{prefix}_learning_rate_warmup_epochs"] = warmup / per_epoch
    return settings | {f"{name}_opt_{key}": value for key, value in own.items()}
