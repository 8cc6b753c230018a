"""Each finding, caused for real."""

import json
import os
import subprocess
import sys

import pytest
import sshd
from support import TINY, cli, module_with, run_ok

# Other tests run beside these, and are neighbours in earnest.
OF_THE_MACHINE = {"neighbour", "steal", "quota"}
# Enough blocks for an interval, and too few to call anything a drift.
LENGTH = {"warmup": 2, "steps": 11}


def kinds(diagnosis):
    return {doubt["kind"] for doubt in diagnosis["doubts"]}


def test_a_clean_run_raises_nothing(model_file):
    result = run_ok(model=model_file(module_with("time.sleep(0.02)")), **LENGTH)
    assert kinds(result.diagnosis) <= OF_THE_MACHINE
    assert (result.diagnosis.advice, result.diagnosis.time["compute"]) == (None, 1)
    assert "stands out" in cli("results", "show").stdout


def test_a_starved_run_is_diagnosed_and_explained(image_folder, store, tmp_path):
    saved, trace = tmp_path / "saved", tmp_path / "trace.json"
    options = {"model": "trivial", "data": image_folder, "image_size": 16, "batch_size": 8}
    options |= {"loader_threads": 1, "checkpoint_dir": saved, "trace": trace, "explain": True}
    result = run_ok(**options, warmup=3, steps=5)
    found = result.diagnosis
    assert "`--cache`" in found.advice
    assert found.time["input_wait"] == pytest.approx(result.value("input_wait"))
    assert min(found.time["copy"], found.time["compute"], found.loader_cores) > 0
    assert sum(found.time.values()) == pytest.approx(1)

    ran = {each.name: bool(each.ratio) for each in found.controls}
    assert ran == {"synthetic data": True, "no communication": False, "forward only": True}
    assert not any("whole processes" in note for note in result.notes)
    shares = [each.share for each in found.operators]
    assert (len(shares), shares) == (10, sorted(shares, reverse=True))
    assert sum(shares) <= 1

    (folder,) = store.glob("[0-9]*")
    assert json.loads((folder / "result.json").read_text())["diagnosis"] == found
    (checkpoint,) = saved.glob("*.safetensors")
    ended = (folder / "events.jsonl").stat().st_mtime
    assert max(checkpoint.stat().st_mtime, trace.stat().st_mtime) <= ended

    shown = cli("results", "show").stdout
    for text in (found.advice, *(doubt.text for doubt in found.doubts)):
        assert (shown.count(text), result.notes.count(text)) == (1, 1)
    assert found.operators[0].name in shown


def test_frequent_checkpoints_take_their_share_and_get_advice(tmp_path):
    """Writing the weights to a file takes far longer than a ninth of so small a step."""
    result = run_ok(**TINY, checkpoint_dir=tmp_path / "saved", checkpoint_every=1, **LENGTH)
    share = result.diagnosis.time["checkpoints"]
    paused = share / (1 - share) * result.value("seconds")
    assert 0 < paused <= result.value("checkpoints") * result.value("checkpoint_stall_time") + 1e-6
    assert "--checkpoint-every" in result.diagnosis.advice


def test_a_rare_checkpoint_gets_no_advice(model_file, tmp_path):
    model = model_file(module_with("time.sleep(0.25)"))
    result = run_ok(model=model, checkpoint_dir=tmp_path / "saved", checkpoint_every=8, **LENGTH)
    assert result.diagnosis.time["checkpoints"] > 0
    assert result.diagnosis.advice is None


def test_a_busy_neighbour_is_a_doubt():
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    busy = subprocess.Popen([sys.executable, "-S", "-c", "while 1: pass"], preexec_fn=on_one_core)
    try:
        done = cli("watch", "--json", "--", "sleep", 1, preexec_fn=on_one_core)
    finally:
        busy.kill()
        busy.wait()
    assert "neighbour" in kinds(json.loads(done.stdout)["diagnosis"])


def test_a_slowed_rank_straggles(model_file):
    model = model_file(module_with("time.sleep(0.1 * torch.distributed.get_rank())"))
    found = run_ok(model=model, devices=2, **LENGTH).diagnosis
    (doubt,) = (each for each in found.doubts if each.kind == "straggler")
    assert doubt.text.startswith("Rank 1 on")
    assert "they wait for rank 1" in found.advice


@pytest.mark.slow
def test_even_hosts_do_not_straggle_and_are_explained_over_ssh(model_file, tmp_path):
    model = model_file(module_with("time.sleep(0.15)"))
    with sshd.serving(tmp_path / "ssh", count=2) as hosts:
        options = hosts.options(0, 1) | {"threads": 1, "explain": True}
        found = run_ok(model=model, **options, warmup=2, steps=5).diagnosis
    assert "straggler" not in kinds(found)
    assert [bool(each.ratio) for each in found.controls] == [False, True, True]
    assert found.operators


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "tensorflow", "mxnet"])
def test_every_framework_names_its_operators(framework):
    options = {"framework": framework, "forward_only": True, "explain": True}
    operators = run_ok(**TINY, **options, steps=2).diagnosis.operators
    assert operators
    assert all(each.seconds > 0 and each.calls > 0 for each in operators)
    assert sum(each.share for each in operators) <= 1 + 1e-9


@pytest.mark.slow
def test_a_control_that_fails_says_so_and_spares_the_run(model_file):
    source = module_with("pass").replace(
        "return super", "assert self.steps != 5\n        return super"
    )
    result = run_ok(model=model_file(source), explain=True, warmup=1, steps=2)
    assert result.diagnosis.operators == []
    assert any("no operators" in note and "AssertionError" in note for note in result.notes)
