"""The diagnosis of synthetic events, where every figure is known."""

import dataclasses
import json
import os
import random
import time
from types import SimpleNamespace

import pytest

from trainmark.core.events import (
    Block,
    ChannelSeries,
    ControlRun,
    Done,
    Evaluation,
    Facts,
    Measurement,
    MonitorSeries,
    Paused,
    Ranks,
    RunCreated,
    ignore_event,
)
from trainmark.core.result import Control, DataInfo, GpuInfo, Machine, Options, RankInfo
from trainmark.frameworks.profiles import operator_totals
from trainmark.machine import limits
from trainmark.monitors import system
from trainmark.monitors.base import Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Track
from trainmark.report.summary import diagnosis_lines
from trainmark.results.finalize import finalize
from trainmark.runner.explain import _controls, _shortened, run_controls
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

IMAGES = {"data": "/images", "loader_threads": 8}
STARVED = {"input_wait": 0.038, "copy": 0.002}
GPU = {"device": "gpu", "precision": "bf16"}


def level(monitor, **means):
    """A monitor whose channels stay at these values."""
    channels = {
        name: ChannelSeries(unit="", kind="level", mean=[mean], peak=[mean], sample=[mean])
        for name, mean in means.items()
    }
    return MonitorSeries(
        monitor=monitor, missing_because=None, start=[0], end=[1], channels=channels
    )


def run_events(timings=(), *, seconds=(0.1,) * 30, extra=(), form="folder", after=(), **options):
    """`timings` are further fields of each block, or a function that gives them.

    `after` are the events, each with its length, that follow every block.
    """
    spec = TrainSpec(**{"device": "cpu", "threads": 8, "devices": 1} | options)
    gpu = GpuInfo(compute_capability=9) if spec.device == "gpu" else None
    record = Options.of(Plan.for_spec(spec).record(spec))
    events = [
        RunCreated(id="", started="", benchmark="train", requested=record),
        Facts(machine=Machine(usable_cores=8, cpu_affinity=8, gpu=gpu)),
        Facts(data=DataInfo(format=form) if spec.data else None),
    ]
    if spec.devices > 1:
        events.append(Ranks([RankInfo(rank=rank, host="h") for rank in range(spec.devices)]))
    now = 0.0
    for index, length in enumerate([1.0, *seconds]):
        now += length
        own = timings() if callable(timings) else dict(timings)
        phase = "measure" if index else "compile"
        events.append(Block(time=now, phase=phase, steps=1, work=8, seconds=length, **own))
        for event in after:
            now += event.seconds
            events.append(dataclasses.replace(event, time=now))
    return [*events, Done(), *extra]


def diagnose(*arguments, **options):
    return finalize(run_events(*arguments, **options))


def kinds(result):
    return {doubt.kind for doubt in result.diagnosis.doubts}


def test_noise_alone_seldom_raises_anything():
    rng, alarms = random.Random(0), 0
    quiet = [level("contention", other_processes=0.1, steal=0.01), level("cpu", cores=7.9)]

    def even_ranks():
        waits = [rng.uniform(0, 0.012) for _ in range(4)]
        return {"rank_seconds": [0.1] * 4, "communication": waits}

    for _ in range(200):
        seconds = [rng.gauss(0.1, 0.004) for _ in range(60)]
        result = diagnose(even_ranks, seconds=seconds, extra=quiet, devices=4)
        alarms += bool(kinds(result) or result.diagnosis.advice)
    assert alarms <= 2


def test_a_slowing_run_is_not_steady():
    assert kinds(diagnose(seconds=[0.1 + index / 1000 for index in range(30)])) == {"unsteady"}


@pytest.mark.parametrize(
    ("options", "cores", "expected"),
    [
        ({}, 8, "38% of the time waits for input; `--cache`"),
        ({"form": "mnist"}, 1, "in memory already"),
        ({"cache": True}, 8, "cached already"),
        ({"cache": True, "loader_threads": 2}, 3, "`--loader-threads 8`"),
        ({"cache": True, "loader_threads": 2}, 8, "cached already"),
        ({"cache": True, "prefetch": 0}, 3, "`--prefetch 2`"),
        ({"cache": True, "distortions": True}, 8, "`--distortions`"),
    ],
)
def test_advice_on_input_applies(options, cores, expected):
    result = diagnose(STARVED, extra=[level("cpu", cores=cores)], **IMAGES | options)
    assert expected in result.diagnosis.advice
    assert ("--cache" in result.diagnosis.advice) == (not options)
    assert result.diagnosis.time["compute"] == pytest.approx(0.6)


def test_a_loader_costs_only_the_cores_that_the_step_wants():
    timings = {"input_wait": 0, "copy": 0, "loader_cpu": 0.2}
    assert "takes 25% of the cores" in diagnose(timings, **IMAGES).diagnosis.advice
    assert diagnose(timings, **IMAGES, threads=5).diagnosis.advice is None
    assert diagnose(timings, **IMAGES, **GPU).diagnosis.advice is None


def test_the_largest_cost_gets_the_advice():
    timings = {
        "input_wait": 0.02,
        "copy": 0,
        "communication": [0.05] * 2,
        "rank_seconds": [0.1] * 2,
    }
    result = diagnose(timings, **IMAGES, devices=2, accumulate=2)
    assert "50% of the time waits for other ranks; `--accumulate 8`" in result.diagnosis.advice


def test_an_evaluation_is_no_checkpoint():
    scores = dict.fromkeys(("step", "epoch", "top_1", "top_5", "examples"), 1)
    after = [Evaluation(seconds=5, **scores), Paused(0.1)]
    result = diagnose(after=after, checkpoint_dir="saved", checkpoint_every=1)
    assert result.diagnosis.time["checkpoints"] == pytest.approx(29 / 59)
    assert "a longer `--checkpoint-every`" in result.diagnosis.advice


@pytest.mark.parametrize(
    ("series", "options", "expected"),
    [
        (level("gpu", utilization=0.4), GPU, "`--batch-size`"),
        (level("gpu", utilization=0.99), GPU | {"precision": "fp32"}, "`--precision bf16`"),
        (level("gpu", utilization=0.99), GPU, None),
        (level("cpu", cores=1), {"threads": 1}, "`--threads 4`"),
        (level("cpu", cores=4), {"threads": 4}, None),
    ],
)
def test_advice_on_computing(series, options, expected):
    advice = diagnose(extra=[series], **options).diagnosis.advice
    assert expected in advice if expected else advice is None


@pytest.mark.parametrize(("pause", "is_advised"), [(0.01, False), (0.0125, True)])
def test_checkpoints_get_advice_from_a_tenth_of_the_time(pause, is_advised):
    """These pauses between steps of 0.1 s are 8.8% and 10.8% of the time."""
    result = diagnose(after=[Paused(pause)], checkpoint_dir="saved", checkpoint_every=1)
    assert ("--checkpoint-every" in (result.diagnosis.advice or "")) == is_advised


def test_what_is_unknown_is_not_called_compute_until_a_control_tells():
    def with_control(ratio, *series):
        control = Control(name="synthetic data", throughput=None, ratio=ratio, text="")
        return diagnose(extra=[ControlRun(control), *series], **options)

    options = IMAGES | GPU | {"framework": "jax"}
    result = diagnose(**options)
    unknown = [name for name, share in result.diagnosis.time.items() if share is None]
    assert unknown == ["input_wait", "copy", "compute"]
    assert "not measured separately" in next(diagnosis_lines(result))[1]
    for ratio, count in ((2.0, 1), (3.0, 1), (1.05, 0)):
        assert sum("`--cache`" in note for note in with_control(ratio).notes) == count
    disturbed = with_control(17, level("contention", other_processes=4))
    assert (kinds(disturbed), disturbed.diagnosis.advice) == ({"neighbour"}, None)


def test_hosts_started_by_hand_get_no_controls():
    options = {"hosts_count": 2, "rendezvous": "localhost:1", "explain": True}
    spec, events = TrainSpec(**options), run_events(**options)
    recorder = SimpleNamespace(events=events, record=events.append)
    run_controls(spec, Plan.for_spec(spec), recorder, ignore_event, pytest.fail)
    assert "no control runs" in finalize(events).notes[-1]


LLAMA = {"model": "llama3_8b", "dataset": "text", "sequence_length": 512, "batch_size": 2}
HOSTS = {"hosts_count": 2, "rendezvous": "localhost:1", "devices": 2}
WAITING = {"communication": [0.05] * 2, "rank_seconds": [0.1] * 2}


def with_memory(gib, **metrics):
    card = GpuInfo(compute_capability=9, memory=gib * 2**30)
    measured = [Measurement(name=name, value=value, unit="") for name, value in metrics.items()]
    return [Facts(machine=Machine(gpu=card)), *measured]


@pytest.mark.parametrize(
    ("timings", "options", "expected"),
    [
        (STARVED, {"data": "/text", "form": "text"}, "memory-mapped"),
        (WAITING, HOSTS | {"strategy": "sharded"}, "`--strategy hybrid_sharded`"),
        (WAITING, HOSTS | {"strategy": "hybrid_sharded"}, "`--accumulate 4`"),
        (WAITING, {"devices": 2, "strategy": "hybrid_sharded"}, "`--strategy allreduce`"),
        ((), HOSTS | {"tensor_parallel": 4}, "`--tensor-parallel 2`"),
        ((), HOSTS | {"tensor_parallel": 2}, None),
        ((), {"activation_checkpointing": "full"}, "only 25% of the memory; `--activation"),
        ((), {"activation_checkpointing": "full", "gib": 24}, None),
    ],
)
def test_advice_for_language_models(timings, options, expected):
    options = LLAMA | GPU | options
    extra = with_memory(options.pop("gib", 80), gpu_peak_memory=20 * 2**30)
    advice = diagnose(timings, extra=extra, **options).diagnosis.advice
    assert expected in advice if expected else advice is None


@pytest.mark.parametrize(
    ("options", "gib", "skipped"),
    [
        ({"strategy": "sharded"}, 141, {}),
        ({"strategy": "hybrid_sharded"}, 80, {"no communication": "not fit: 119.2 GiB"}),
        ({"strategy": "sharded"}, 24, {"no communication": "not fit", "forward only": "29.8 GiB"}),
        ({"tensor_parallel": 2}, 141, dict.fromkeys(["no communication", "forward only"], "other")),
    ],
)
def test_a_control_is_the_same_work_or_is_skipped(options, gib, skipped):
    options = LLAMA | GPU | options | {"devices": 2, "data": "/text", "tokenizer": "bytes"}
    options |= {"activation_checkpointing": "full", "optimizer": "adamw", "layers": 4}
    result = diagnose(extra=with_memory(gib, parameters=8e9), **options)
    spec = TrainSpec(**options | {"batch_size": None, "sequence_length": None})
    ways = dict(_controls(_shortened(spec, result), result))
    reasons = {name: way for name, way in ways.items() if isinstance(way, str)}
    ran = [way for name, way in ways.items() if name not in reasons]
    assert reasons.keys() == skipped.keys()
    assert all(part in reasons[name] for name, part in skipped.items())
    assert {(c.batch_size, c.layers, c.tensor_parallel) for c in ran} == {
        (2, 4, spec.tensor_parallel)
    }
    assert (ran[0].data, ran[0].tokenizer, ran[0].sequence_length) == (None, None, 512)


@pytest.mark.parametrize(
    ("busy", "stolen", "held", "expected"),
    [
        (0, 0, 0, set()),
        (999, 0, 0, {"neighbour"}),
        (0, 999, 0, {"steal"}),
        (0, 0, 10**7, {"quota"}),
    ],
)
def test_the_kernels_counters_raise_doubts(tmp_path, monkeypatch, busy, stolen, held, expected):
    def write(busy, stolen, held):
        (tmp_path / "stat").write_text(f"cpu0 {1 + busy} 0 0 0 0 0 0 {stolen} 0\n")
        (tmp_path / "cpu.stat").write_text(f"throttled_usec {held}")

    (tmp_path / "membership").write_text("0::/")
    (tmp_path / "cpu.max").write_text("50000 100000")
    monkeypatch.setattr(system, "STAT", tmp_path / "stat")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "allowed_cpus", lambda: {0})
    track, target = Track(system.Contention(), 0.1), Target(Tree(os.getpid()), {})
    target.tree.refresh()
    track.start(target)
    for seconds, counters in enumerate([(0, 0, 0), (busy, stolen, held)]):
        write(*counters)
        track.add(time.monotonic() + 10 * seconds, track.monitor.sample())
    assert kinds(diagnose(extra=[track.to_event()])) == expected


def test_an_operator_is_not_charged_for_those_that_it_calls(tmp_path):
    calls = [("linear", 1, 0, 100), ("mm", 1, 10, 60), ("mm", 1, 100, 40), ("relu", 2, 20, 5)]
    events = [
        {"cat": "cpu_op", "name": name, "pid": 0, "tid": thread, "ts": start, "dur": length}
        for name, thread, start, length in calls
    ]
    events += [events[0] | {"cat": "kernel", "name": "gemm", "ts": start} for start in (0, 20)]
    (path := tmp_path / "profile").write_text(json.dumps({"traceEvents": events}))
    on_cpu = {"linear": (40e-6, 1), "mm": (100e-6, 2), "relu": (5e-6, 1)}
    assert operator_totals("torch", path, on_gpu=False) == on_cpu
    assert operator_totals("torch", path, on_gpu=True) == {"gemm": (200e-6, 2)}
