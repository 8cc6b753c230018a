"""`--explain`: short control runs that each leave one thing out, and a profile."""

import copy
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Event
from trainmark.core.result import Result
from trainmark.diagnosis import revised
from trainmark.diagnosis.advice import NO_COMMUNICATION, SYNTHETIC
from trainmark.diagnosis.time_breakdown import communicates
from trainmark.launchers.connection import Listener, announce
from trainmark.runner import measure
from trainmark.spec.base import Spec
from trainmark.spec.optimizer import ScheduleOptions
from trainmark.spec.options import options_of
from trainmark.spec.train import CheckpointOptions, EvaluationOptions, TrainSpec
from trainmark.store import Store

CONTROL_SECONDS = 5.0
_STEPS_BEFORE_PROFILE = 4  # the most that compiling takes, and one
# Or it runs long stretches of operators as one.
_MXNET_ONE_BY_ONE = {"MXNET_EXEC_BULK_EXEC_TRAIN": "0", "MXNET_EXEC_BULK_EXEC_INFERENCE": "0"}
_ONE_POINT = ("host", "each", "device_index")

_BY_HAND = (
    "--explain makes no control runs for a job whose hosts or tasks were started one by one. "
    "Start it with --host or --devices."
)


def explained(spec: Spec, result: Result, show: Listener) -> Result:
    """With what the control runs of --explain found. Ctrl-C leaves the stored run as it was."""
    if not (isinstance(spec, TrainSpec) and spec.explain) or result.status != "ok":
        return result
    if result.requested["hosts_count"] > 1 and not spec.host:
        return _noted(result, _BY_HAND)
    short = _shortened(spec, result)
    controls = [_control(name, way, result, show) for name, way in _controls(short, result)]
    result = revised(result, controls=controls)
    try:
        return revised(result, operators=_operators(short, show))
    except RunError as error:
        return _noted(result, f"--explain has no operators to show. {error}")


def _noted(result: Result, note: str) -> Result:
    return dataclasses.replace(result, notes=[*result.notes, note])


def _varied(spec: TrainSpec, **changes: Any) -> TrainSpec:
    """With the changes, and without the options that they leave with no effect."""
    draft = copy.copy(spec)
    while changes:
        vars(draft).update(changes)
        changes = {
            each.name: each.default
            for each in options_of(TrainSpec)
            if each.needs and getattr(draft, each.name) != each.default
            if not each.needs.holds(draft)
        }
    return dataclasses.replace(draft)


def _shortened(spec: TrainSpec, result: Result) -> TrainSpec:
    """The same steps for a few seconds, with nothing between them and nothing written."""
    groups = (CheckpointOptions.group, EvaluationOptions.group, ScheduleOptions.group)
    names = ("explain", "trace", "epochs", "steps", "warmup", "min_time", "repeats")
    dropped = {
        each.name: each.default
        for each in options_of(TrainSpec)
        if each.name in names or (each.group in groups and each.name != "train_accuracy")
    }
    point = {name: result.requested[name] for name in _ONE_POINT}
    seconds = min(CONTROL_SECONDS, result.value("seconds") or CONTROL_SECONDS)
    return _varied(spec, **dropped, **point, max_time=seconds, compile=result.spec["compile"])


def _controls(short: TrainSpec, result: Result) -> Iterator[tuple[str, TrainSpec | str]]:
    """Each one's Spec, or why there is none."""
    shape = {key: result.spec[key] for key in ("dataset", "image_size", "classes", "batch_size")}
    if not short.data:
        yield SYNTHETIC, "The run's data is synthetic already."
    else:
        yield SYNTHETIC, _varied(short, data=None, **shape)
    if communicates(result):
        yield NO_COMMUNICATION, _varied(short, strategy="independent", parameter_device="cpu")
    else:
        yield NO_COMMUNICATION, "The run exchanges no gradients."
    if short.forward_only:
        yield "forward only", "The run is forward only already."
    else:
        yield "forward only", _varied(short, forward_only=True)


def _control(name: str, way: TrainSpec | str, result: Result, show: Listener) -> dict[str, Any]:
    missing = {"name": name, "throughput": None, "ratio": None}
    if isinstance(way, str):
        return missing | {"text": way}
    try:
        rate = _run_aside(way, f"Control run: {name}", show, []).metrics["throughput"]
    except RunError as error:
        return missing | {"text": str(error)}
    ratio = (rate.value or 0) / (result.value("throughput") or 1)
    text = f"{ratio:.2f} times the run's speed."
    return {"name": name, "throughput": dataclasses.asdict(rate), "ratio": ratio, "text": text}


def _operators(short: TrainSpec, show: Listener) -> list[dict[str, Any]]:
    spec = _varied(short, profile=True, warmup=_STEPS_BEFORE_PROFILE, steps=1, max_time=None)
    if spec.framework == "mxnet":
        spec = _varied(spec, env={**_MXNET_ONE_BY_ONE, **spec.env})
    events: list[Event] = []
    _run_aside(spec, "Profiling", show, events)
    found: list[dict[str, Any]] = next(each["operators"] for each in events if "operators" in each)
    if not found:
        raise RunError("The framework's profiler recorded none on this device.")
    return found


def _run_aside(spec: TrainSpec, title: str, show: Listener, events: list[Event]) -> Result:
    """Outside the store, where gates would judge it."""
    announce(show, title)
    try:
        with tempfile.TemporaryDirectory(prefix="trainmark-") as folder:
            result = measure(spec, Store(folder), events.append)
    except UsageError as error:
        raise RunError(f"Its run was refused: {error}") from None
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if result.status != "ok":
        raise RunError(f"Its run ended as {result.status}: {result.error}")
    return result
