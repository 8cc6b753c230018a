"""The diagnosis of made-up events, where every figure is known."""

import dataclasses
import json
import os
import random
import time

import pytest
from trainmark.report.diagnosis import diagnosis_lines

from trainmark import Result
from trainmark.diagnosis import diagnosed, revised
from trainmark.frameworks.profiles import operator_totals
from trainmark.machine import limits
from trainmark.monitors import contention
from trainmark.monitors.base import Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.track import Track
from trainmark.results.finalize import build_result
from trainmark.results.monitors import summarise
from trainmark.runner.explain import explained
from trainmark.spec.train import TrainSpec

PHOTOS = {"data": "/photos", "loader_threads": 8}
STARVED = {"input_wait": 0.038, "copy": 0.002}
GPU = {"device": "gpu", "precision": "bf16"}


def level(**means):
    channels = {name: {"mean": mean, "phases": {}} for name, mean in means.items()}
    return {"missing_because": None, "channels": channels}


def diagnose(seen=(), *, seconds=(0.1,) * 30, monitors=(), form="folder", after=(), **options):
    """`seen` is what each block saw, or a function that gives it."""
    spec = TrainSpec(**{"device": "cpu", "threads": 8, "devices": 1} | options).to_record()
    gpu = {"compute_capability": 9} if spec["device"] == "gpu" else None
    machine = {"usable_cores": 8, "cpu_affinity": 8, "gpu": gpu}
    ranks = [{"rank": rank, "host": "h"} for rank in range(spec["devices"])]
    events, now = [{"event": "ranks", "ranks": ranks if ranks[1:] else []}], 0.0
    for index, length in enumerate([1.0, *seconds]):
        now += length
        block = {"event": "block", "time": now, "steps": 1, "work": 8, "seconds": length}
        own = seen() if callable(seen) else dict(seen)
        events.append(block | {"phase": "measure" if index else "compile"} | own)
        for event in after:
            now += event["seconds"]
            events.append(event | {"time": now})
    events = [{"repeat": 0} | event for event in [*events, {"event": "done"}]]
    blank = Result(id="", started="", benchmark="train", status="ok", spec=spec, requested=spec)
    data = {"format": form} if spec["data"] else {}
    built = build_result(blank, events)
    known = dataclasses.replace(built, machine=machine, data=data, monitors=dict(monitors))
    return diagnosed(known, events)


def kinds(result):
    return {doubt["kind"] for doubt in result.diagnosis["doubts"]}


def test_noise_alone_seldom_raises_anything():
    rng, alarms = random.Random(0), 0
    quiet = {"contention": level(other_processes=0.1, steal=0.01), "cpu": level(cores=7.9)}

    def even_ranks():
        waits = [rng.uniform(0, 0.012) for _ in range(4)]
        return {"rank_seconds": [0.1] * 4, "communication": waits}

    for _ in range(200):
        seconds = [rng.gauss(0.1, 0.004) for _ in range(60)]
        result = diagnose(even_ranks, seconds=seconds, monitors=quiet, devices=4)
        alarms += bool(kinds(result) or result.diagnosis["advice"])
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
    result = diagnose(STARVED, monitors={"cpu": level(cores=cores)}, **PHOTOS | options)
    assert expected in result.diagnosis["advice"]
    assert ("--cache" in result.diagnosis["advice"]) == (not options)
    assert result.diagnosis["time"]["compute"] == pytest.approx(0.6)


def test_a_loader_costs_only_the_cores_that_the_step_wants():
    seen = {"input_wait": 0, "copy": 0, "loader_cpu": 0.2}
    assert "takes 25% of the cores" in diagnose(seen, **PHOTOS).diagnosis["advice"]
    assert diagnose(seen, **PHOTOS, threads=5).diagnosis["advice"] is None
    assert diagnose(seen, **PHOTOS, **GPU).diagnosis["advice"] is None


def test_the_largest_cost_gets_the_advice():
    seen = {"input_wait": 0.02, "copy": 0, "communication": [0.05] * 2, "rank_seconds": [0.1] * 2}
    result = diagnose(seen, **PHOTOS, devices=2, accumulate=2)
    assert "50% of the time waits for other ranks; `--accumulate 8`" in result.diagnosis["advice"]


def test_an_evaluation_is_no_checkpoint():
    scores = dict.fromkeys(("step", "epoch", "top_1", "top_5", "examples"), 1)
    after = [{"event": "evaluation", "seconds": 5, **scores}, {"event": "pause", "seconds": 0.1}]
    result = diagnose(after=after, checkpoint_dir="saved", checkpoint_every=1)
    assert result.diagnosis["time"]["checkpoints"] == pytest.approx(29 / 59)
    assert "a longer `--checkpoint-every`" in result.diagnosis["advice"]


@pytest.mark.parametrize(
    ("monitors", "options", "expected"),
    [
        ({"gpu": level(utilization=0.4)}, GPU, "`--batch-size`"),
        ({"gpu": level(utilization=0.99)}, GPU | {"precision": "fp32"}, "`--precision bf16`"),
        ({"gpu": level(utilization=0.99)}, GPU, None),
        ({"cpu": level(cores=1)}, {"threads": 1}, "`--threads 4`"),
        ({"cpu": level(cores=4)}, {"threads": 4}, None),
    ],
)
def test_advice_on_computing(monitors, options, expected):
    advice = diagnose(monitors=monitors, **options).diagnosis["advice"]
    assert expected in advice if expected else advice is None


def test_what_is_unknown_is_not_called_compute_until_a_control_tells():
    result = diagnose(**PHOTOS, **GPU, framework="jax")
    unknown = [name for name, share in result.diagnosis["time"].items() if share is None]
    assert unknown == ["input_wait", "copy", "compute"]
    assert "not measured separately" in next(diagnosis_lines(result))[1]
    for ratio, count in ((2.0, 1), (3.0, 1), (1.05, 0)):
        result = revised(result, controls=[{"name": "synthetic data", "ratio": ratio}])
        assert sum("`--cache`" in note for note in result.notes) == count
    disturbed = {"doubts": [{"kind": "neighbour", "text": ""}]}
    fast = [{"name": "synthetic data", "ratio": 17}]
    assert revised(result, **disturbed, controls=fast).diagnosis["advice"] is None


def test_hosts_started_by_hand_get_no_controls():
    options = {"hosts_count": 2, "rendezvous": "localhost:1", "explain": True}
    result = explained(TrainSpec(**options), diagnose(**options), print)
    assert "no control runs" in result.notes[-1]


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
    monkeypatch.setattr(contention, "STAT", tmp_path / "stat")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "allowed_cpus", lambda: {0})
    track, target = Track(contention.Contention(), 0.1), Target(Tree(os.getpid()), {})
    target.tree.refresh()
    track.start(target)
    for seconds, counters in enumerate([(0, 0, 0), (busy, stolen, held)]):
        write(*counters)
        track.add(time.monotonic() + 10 * seconds, track.monitor.sample())
    assert kinds(diagnose(monitors=summarise([([track.to_event()], [])]))) == expected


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
