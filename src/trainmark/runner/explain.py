"""`--explain`: short control runs that each leave one thing out, and a profile."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from trainmark.core.errors import RunError
from trainmark.core.events import (
    ControlRun,
    Event,
    Listener,
    Note,
    OperatorProfile,
    Progress,
    of_type,
)
from trainmark.core.result import Control, Result
from trainmark.diagnosis.advice import NO_COMMUNICATION, SYNTHETIC, host_memory, hosts_and_devices
from trainmark.diagnosis.time_breakdown import communicates
from trainmark.results.finalize import finalize
from trainmark.results.process import Process
from trainmark.runner import Runner
from trainmark.runner.recorder import Recorder
from trainmark.runner.turns import NoTurnsError, paired_rate, record_by_turns
from trainmark.spec.optimizer import ScheduleOptions
from trainmark.spec.options import options_of
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.train import CheckpointOptions, EvaluationOptions, TrainSpec

RunControl = Callable[[TrainSpec, Plan], list[Event]]
EventsOf = Callable[[str, TrainSpec, str], list[Event]]  # by name, Spec and title

CONTROL_SECONDS = 5.0
_UNCHANGED = "unchanged"
_STEPS_BEFORE_PROFILE = 4  # the most that compiling takes, and one
# Or it runs long stretches of operators as one.
_MXNET_ONE_BY_ONE = {"MXNET_EXEC_BULK_EXEC_TRAIN": "0", "MXNET_EXEC_BULK_EXEC_INFERENCE": "0"}

_BY_HAND = (
    "--explain makes no control runs for a job whose hosts or tasks were started one by one. "
    "Start it with --host or --devices."
)


def run_controls(
    spec: TrainSpec, plan: Plan, recorder: Recorder, listener: Listener, run: RunControl
) -> None:
    """Record what the control runs and the profile find."""
    if (result := finalize(recorder.events)).status != "ok":
        return
    if plan.hosts_count > 1 and not plan.hosts:
        recorder.record(Note(_BY_HAND))
        return

    short = _shortened(spec, result)
    ways = dict(_controls(short, result))
    specs = {name: way for name, way in ways.items() if isinstance(way, TrainSpec)}
    events = _by_turns(short, specs, plan, recorder, listener) if specs else {}

    def events_of(name: str, control: TrainSpec, title: str) -> list[Event]:
        if name not in events:
            listener(Progress(title))
            events[name] = run(control, _plan_of(control, plan))
        return _succeeded(events[name])

    reference = _throughput(events.get(_UNCHANGED)) or result.value("throughput") or 1
    controls = [_control(name, way, reference, events_of) for name, way in ways.items()]
    for control in controls:
        recorder.record(ControlRun(control))
    try:
        recorder.record(_profile(short, events_of))
    except RunError as error:
        recorder.record(Note(f"--explain has no operators to show. {error}"))


def _by_turns(
    short: TrainSpec,
    controls: dict[str, TrainSpec],
    plan: Plan,
    recorder: Recorder,
    listener: Listener,
) -> dict[str, list[Event]]:
    """The controls and the unchanged run, which profiles at its end where it can."""
    specs = {_UNCHANGED: _varied(short, profile=short.framework != "mxnet"), **controls}
    listener(Progress(f"Control runs: {', '.join(controls)}"))
    runs = [(Runner(each, None), _plan_of(each, plan)) for each in specs.values()]
    try:
        recorders = record_by_turns(runs, stop_at_failure=False)
    except NoTurnsError as error:
        recorder.record(Note(f"The control runs were whole processes, since {error}."))
        return {}
    if len(recorders) < len(specs):  # only an interruption ends the others
        raise KeyboardInterrupt
    return {name: recorders[side].events for side, name in enumerate(specs)}


def _plan_of(control: TrainSpec, plan: Plan) -> Plan:
    paths = dataclasses.replace(Paths.of(control), requirements=plan.paths.requirements)
    return dataclasses.replace(plan, repeats=1, paths=paths)


def _throughput(events: list[Event] | None) -> float | None:
    """Of a run whose timing came to its end, even if its profile then failed."""
    is_timed = events and Process(events).stop == "turns"
    return paired_rate(finalize(events)).value if events and is_timed else None


def _succeeded(events: list[Event]) -> list[Event]:
    if (failure := Process(events).failure) is None:
        return events
    if failure.status == "interrupted":
        raise KeyboardInterrupt
    how = "was refused" if failure.status == "refused" else f"ended as {failure.status}"
    raise RunError(f"Its run {how}: {failure.message}")


def _varied(spec: TrainSpec, **changes: Any) -> TrainSpec:
    """A new Spec with the changes, and without the options that they leave with no effect."""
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
    seconds = min(CONTROL_SECONDS, result.value("seconds") or CONTROL_SECONDS)
    if result.spec["dataset"] == "text" and ".py:" not in spec.model:
        dropped["batch_size"] = result.spec.batch_size  # the default follows what else changes
    return _varied(spec, **dropped, max_time=seconds, compile=result.spec["compile"])


def _controls(short: TrainSpec, result: Result) -> Iterator[tuple[str, TrainSpec | str]]:
    """Each one's Spec, or why there is none."""
    keys = ("dataset", "image_size", "sequence_length", "classes", "batch_size")
    shape = {key: result.spec[key] for key in keys}
    if not short.data:
        yield SYNTHETIC, "The run's data is synthetic already."
    else:
        yield SYNTHETIC, _varied(short, data=None, **shape)
    if communicates(result):
        alone = _varied(short, strategy="independent", parameter_device="cpu")
        yield NO_COMMUNICATION, _obstacle_to_whole_model(alone, result) or alone
    else:
        yield NO_COMMUNICATION, "The run exchanges no gradients."
    if short.forward_only:
        yield "forward only", "The run is forward only already."
    else:
        forward = _varied(short, forward_only=True)
        yield "forward only", _obstacle_to_whole_model(forward, result) or forward


def _obstacle_to_whole_model(control: TrainSpec, result: Result) -> str | None:
    """In these controls, every device holds and computes the whole model."""
    spec, gpu = result.spec, result.machine.gpu
    if spec["tensor_parallel"] > 1:
        return "Without tensor parallelism each device would do other work."
    if spec["strategy"] not in ("sharded", "hybrid_sharded"):
        return None
    weights = result.value("parameters") or 0
    trained = (result.value("trainable_parameters") or weights) if control.trains else 0
    states = {"sgd": 0, "momentum": 1, "lars": 1}.get(spec["optimizer"], 2)
    needed = 4 * (weights + trained * (1 + states))
    if gpu:
        fits = needed < (gpu.memory or math.inf)
    else:  # a full host swaps or kills other programs, so the activations count too
        on_host = needed * hosts_and_devices(result)[1] + (result.value("peak_memory") or 0)
        fits = on_host < (host_memory(result) or math.inf)
    return None if fits else f"Unsharded, it would not fit: {needed / 2**30:,.1f} GiB per device."


def _control(name: str, way: TrainSpec | str, reference: float, events_of: EventsOf) -> Control:
    if isinstance(way, str):
        return Control(name=name, throughput=None, ratio=None, text=way)
    try:
        rate = paired_rate(finalize(events_of(name, way, f"Control run: {name}")))
    except RunError as error:
        return Control(name=name, throughput=None, ratio=None, text=str(error))
    ratio = (rate.value or 0) / reference
    text = f"{ratio:.2f} times the run's speed."
    return Control(name=name, throughput=dataclasses.asdict(rate), ratio=ratio, text=text)


def _profile(short: TrainSpec, events_of: EventsOf) -> OperatorProfile:
    spec = _varied(short, profile=True, warmup=_STEPS_BEFORE_PROFILE, steps=1, max_time=None)
    name = _UNCHANGED
    if spec.framework == "mxnet":
        name, spec = "profile", _varied(spec, env={**_MXNET_ONE_BY_ONE, **spec.env})
    profile = of_type(OperatorProfile, events_of(name, spec, "Profiling"))[-1]
    if not profile.operators:
        raise RunError("The framework's profiler recorded none on this device.")
    return OperatorProfile(profile.operators)
