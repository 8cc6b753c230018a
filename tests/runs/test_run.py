import json
import os
import pty
import subprocess

import pytest
from support import COMMAND, TINY, TINY_FLAGS, cli, events_of, module_with, run_ok, start

from trainmark.core.events import Facts, Resolved, decode, of_type
from trainmark.models import images
from trainmark.results.finalize import finalize


def test_a_run_prints_and_stores_one_result(store):
    flags = ["--steps", 40, "--warmup", 3, "--label", "team=[red]a", "--env", "TOKEN=hunter2"]
    done = cli("run", *TINY_FLAGS, *flags, "--json")
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stderr
    result = json.loads(done.stdout)
    value = {name: metric["value"] for name, metric in result["metrics"].items()}
    assert (result["status"], result["schema_version"], result["benchmark"]) == ("ok", 1, "train")
    assert (value["steps"], value["warmup_steps"], value["samples"]) == (40, 3, 160)
    assert value["throughput"] == pytest.approx(160 / value["seconds"])
    assert 0 < value["step_time_median"] <= value["step_time_p99"] < value["seconds"]
    throughput = result["metrics"]["throughput"]
    assert throughput["low"] < throughput["value"] < throughput["high"]
    assert (throughput["unit"], throughput["interval"]) == ("images/s", "within_run")
    assert (result["requested"]["precision"], result["spec"]["precision"]) == (None, "fp32")
    assert (result["spec"]["device"], result["spec"]["threads"]) == ("cpu", 1)
    assert result["machine"]["usable_cores"] >= 1
    assert result["software"]["framework_version"].startswith("2.")

    assert json.loads((store / result["id"] / "result.json").read_text()) == result
    assert not any("hunter2" in file.read_text() for file in (store / result["id"]).iterdir())
    events = list(map(decode, events_of(store)))
    assert finalize(events).to_dict() == result
    (resolved,) = of_type(Resolved, events)
    assert not {"env", "label", "seed"} & resolved.options.keys()
    assert not any(facts.spec for facts in of_type(Facts, events))
    assert json.loads(cli("results", "list", "--json").stdout) == [result]
    assert "team=[red]a" in cli("results", "list").stdout
    assert "95% interval within this run" in cli("results", "show", result["id"][-6:]).stdout


def test_an_open_run_says_why_it_stopped():
    result = run_ok(**TINY, max_time=0.5)
    assert result.spec["min_time"] == 0.5
    assert result.spec["warmup"] == result.value("warmup_steps") >= 1
    assert result.notes[0].startswith(("Stopped at --max-time", "Stopped on reaching ±2%"))


def test_repeats_give_an_interval_between_processes():
    result = run_ok(**TINY, steps=5, warmup=1, repeats=3)
    assert result.metrics["throughput"].interval == "between_runs"
    assert len({each["throughput"] for each in result.repeats}) == 3
    assert len({each["loss"] for each in result.repeats}) == 1
    assert result.value("throughput") == pytest.approx(
        60 / sum(e["seconds"] for e in result.repeats)
    )


def test_a_slow_first_step_is_compile_time_and_not_throughput(model_file):
    result = run_ok(model=model_file(module_with("time.sleep(2 * (self.steps == 1))")), steps=3)
    assert result.value("compile_time") > 1.9 > result.value("seconds")
    assert result.metrics["throughput"].low is None
    assert any("Too few steps" in note for note in result.notes)


def test_forward_only_has_no_loss():
    result = run_ok(model="lenet", forward_only=True, steps=2, preset="stock", precision="bf16")
    assert "loss" not in result.metrics
    assert result.spec["layout"] == "channels_first"
    assert result.settings["environment"] == {}


def test_a_graph_from_python_runs():
    result = run_ok(model=images(8).conv(4, 3).relu().global_average().dense(5), steps=2)
    assert (result.value("parameters"), result.spec["classes"]) == (4 * 28 + 25, 5)


def test_a_language_model_counts_tokens(model_file):
    source = """
from trainmark.models import tokens
def build(sequence_length=4):
    return tokens(sequence_length).embedding(11, 8).attention(2, causal=True).dense(11)
"""
    result = run_ok(model=model_file(source), sequence_length=6, batch_size=2, steps=3, warmup=0)
    assert (result.metrics["throughput"].unit, result.value("samples")) == ("tokens/s", 36)
    assert any("no warm-up" in note for note in result.notes)


def test_two_runs_share_a_store_at_once(store):
    runs = [start("run", *TINY_FLAGS, "--steps", 20, "--json") for _ in range(2)]
    ids = {json.loads(run.communicate()[0])["id"] for run in runs}
    listed = json.loads(cli("results", "list", "--json").stdout)
    assert {each["id"]: each["status"] for each in listed} == dict.fromkeys(ids, "ok")
    assert len(ids) == 2

    (store / ids.pop() / "result.json").write_text("{")
    done = cli("results", "list", "--json")
    assert [each["id"] for each in json.loads(done.stdout)] == list(ids)
    assert "Cannot read" in done.stderr


def test_a_terminal_gets_live_progress():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", *TINY_FLAGS, "--max-time", "1.5", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.PIPE, env=environment) as run:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123, PT011, PT012
            while True:
                shown += terminal.read(4096)
        assert json.load(run.stdout)["status"] == "ok"
    assert b"\x1b[" in shown
    assert b"Measuring" in shown


def test_models_and_info():
    models = json.loads(cli("models", "--json").stdout)
    assert next(m for m in models if m["name"] == "resnet50")["parameters"] == 25_557_032
    assert "224×224×3" in cli("models").stdout
    info = json.loads(cli("info", "--json").stdout)
    assert info["software"]["framework"] == "torch"
    assert info["machine"]["memory"] > 0
    assert any("GPU" in line for line in info["missing"])


@pytest.mark.slow
def test_torch_compile_trains_the_same():
    model = images(8).conv(4, 3, bias=False).batch_norm().relu().global_average().dense(5)
    options = {"model": model, "batch_size": 4, "steps": 2, "warmup": 1, "optimizer": "lars"}
    eager, compiled = (run_ok(**options, compile=each) for each in (False, True))
    assert compiled.value("loss") == pytest.approx(eager.value("loss"), rel=1e-3)
