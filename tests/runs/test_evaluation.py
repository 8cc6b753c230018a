import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SLOW_BUT_TORCH, run_ok, start, wait_until

import trainmark


@pytest.mark.parametrize("framework", SLOW_BUT_TORCH)
def test_training_stops_at_the_target(mnist, framework):
    options = {"target_accuracy": 0.97, "train_accuracy": True, "framework": framework}
    result = run_ok(model="lenet", data=mnist, batch_size=16, **options)
    assert result.value("top_5_accuracy") >= result.value("top_1_accuracy") >= 0.97
    assert [(e["step"] % 25, e["examples"]) for e in result.evaluations][-1] == (0, 103)
    assert result.value("time_to_accuracy") > result.value("seconds")
    assert 0.1 < result.value("train_top_1_accuracy") <= result.value("train_top_5_accuracy") <= 1
    assert result.spec["max_time"] is None


def test_a_missed_target_is_said(mnist):
    options = {"target_accuracy": 1, "epochs": 0.5, "eval_every": 10, "learning_rate": 0}
    result = run_ok(model="trivial", data=mnist, batch_size=8, **options)
    assert [each["step"] for each in result.evaluations] == [10, 20, 25]
    assert result.metrics["time_to_accuracy"].value is None
    assert any("Missed the target" in note for note in result.notes)


@pytest.mark.parametrize(
    ("trains", "scores"),
    [
        ("torch", "jax"),
        pytest.param("jax", "tensorflow", marks=pytest.mark.slow),
        pytest.param("tensorflow", "mxnet", marks=pytest.mark.slow),
        pytest.param("mxnet", "torch", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_scores_the_same_on_another_framework(mnist, tmp_path, trains, scores):
    common = {"model": "resnet20", "data": mnist, "checkpoint_dir": tmp_path}
    trained = run_ok(**common, framework=trains, batch_size=8, epochs=0.8, eval_every=1000)
    scored = run_ok(**common, framework=scores, batch_size=25, eval=True)
    assert 0.1 < trained.value("top_5_accuracy") < 1 or 0.1 < trained.value("top_1_accuracy") < 1
    for key in ("step", "top_1", "top_5", "examples"):
        assert scored.evaluations[0][key] == trained.evaluations[0][key]
    assert scored.value("throughput") > 0


def test_eval_follows_new_checkpoints(mnist, tmp_path, store):
    common = {
        "model": "trivial",
        "data": mnist,
        "checkpoint_dir": tmp_path,
        "results": tmp_path / "r",
    }
    with pytest.raises(trainmark.UsageError, match="no checkpoint in"):
        run_ok(**common, eval=True)
    flags = ["--model", "trivial", "--data", mnist, "--checkpoint-dir", tmp_path, "--json"]
    follower = start("run", *flags, "--eval", "--eval-follow", 600)
    for step in (2, 4):
        run_ok(**common, steps=2, warmup=0)
        wanted = f'"step":{step},'
        wait_until(
            lambda wanted=wanted: any(wanted in f.read_text() for f in store.glob("*/events.jsonl"))
        )
    follower.terminate()
    assert [e["step"] for e in json.loads(follower.communicate()[0])["evaluations"]] == [2, 4]


def test_mlperfs_own_checker_accepts_the_log(cifar10, tmp_path):
    log = tmp_path / "mlperf.log"
    options = {"optimizer": "lars", "schedule": "polynomial", "eval_every": "1epoch", "epochs": 2}
    result = run_ok(model="resnet20", data=cifar10, batch_size=10, mlperf_log=log, **options)
    unnamed = '"key": "submission_benchmark", "value": null'
    assert unnamed in log.read_text()  # ResNet-20 on CIFAR-10 is none of MLPerf's benchmarks
    log.write_text(log.read_text().replace(unnamed, unnamed.replace("null", '"resnet"')))
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage", "training"]
    done = subprocess.run(
        [*checker, "--ruleset", "4.0.0", log], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [json.loads(line.removeprefix(":::MLLOG ")) for line in log.read_text().splitlines()]
    last = {line["key"]: line for line in lines}
    assert last["eval_accuracy"]["value"] == result.value("top_1_accuracy")
    assert (last["train_samples"]["value"], last["eval_samples"]["value"]) == (50, 10)
    assert last["run_stop"]["metadata"]["status"] == "aborted"
    assert [line["time_ms"] for line in lines] == sorted(line["time_ms"] for line in lines)


@pytest.mark.parametrize("framework", SLOW_BUT_TORCH)
def test_a_trace_names_the_operators(tmp_path, framework):
    trace = tmp_path / "trace"
    result = run_ok(
        model="lenet", framework=framework, batch_size=2, steps=2, warmup=1, trace=trace
    )
    assert result.value("steps") == 2
    assert (b"fusion" if framework == "jax" else b"conv") in trace.read_bytes().lower()
    if framework != "tensorflow":
        assert json.loads(trace.read_text())["traceEvents"]


def test_a_checkpoint_is_refused_for_other_class_names(image_folder, tmp_path):
    data = shutil.copytree(image_folder, tmp_path / "data")
    common = {"model": "lenet", "data": data, "checkpoint_dir": tmp_path / "saved", "batch_size": 4}
    run_ok(**common, steps=1)
    run_ok(**common, eval=True)
    for split in filter(Path.is_dir, data.iterdir()):
        min(split.iterdir()).rename(split / "zebra")  # which renumbers every class
    for options in ({"eval": True}, {"steps": 1}):
        with pytest.raises(trainmark.UsageError, match="other class names"):
            run_ok(**common, **options)
