import json
import random
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import SLOW_BUT_TORCH, TINY, TINY_FLAGS, cli, run_ok, start, wait_until

import trainmark

WITH_DROPOUT = """
from trainmark.models import images
def build(image_size, channels, classes):
    x = images(image_size, channels).conv(4, 3, 2, bias=False).batch_norm().relu()
    return x.flatten().dropout().dense(classes)
"""


def steps_in(folder):
    return sorted(int(file.stem[5:]) for file in folder.glob("step-*.safetensors"))


@pytest.mark.parametrize("framework", SLOW_BUT_TORCH)
def test_a_killed_run_resumes_as_if_never_stopped(mnist, tmp_path, model_file, framework):
    flags = ["run", "--model", model_file(WITH_DROPOUT), "--data", mnist, "--distortions"]
    flags += ["--framework", framework, "--batch-size", 16, "--accumulate", 2, "--warmup", 0]
    flags += ["--schedule", "cosine", "--lr-period", 20, "--checkpoint-every", 10]
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    assert cli(*flags, "--steps", 20, "--checkpoint-dir", straight).returncode == 0

    run = start(*flags, "--steps", 10**6, "--checkpoint-dir", killed, "--checkpoint-keep", 10**6)
    wait_until(lambda: steps_in(killed))
    run.kill()
    run.communicate()
    time.sleep(1)  # for the worker to follow
    for step in steps_in(killed)[1:]:
        (killed / f"step-{step:09d}.safetensors").unlink()
    resumed = cli(*flags, "--steps", 10, "--checkpoint-dir", killed)
    assert "Resumed from step 10" in resumed.stdout, resumed.stderr

    wanted, found = (load_file(each / "step-000000020.safetensors") for each in (straight, killed))
    assert wanted.keys() == found.keys() >= {"velocity/conv_1.weight", "batch_norm_1.mean"}
    for key in wanted:
        np.testing.assert_array_equal(found[key], wanted[key], key)


@pytest.mark.parametrize("mode", ["blocking", "background"])
def test_the_last_checkpoints_are_kept(tmp_path, mode):
    options = {"checkpoint_every": 2, "checkpoint_keep": 3, "checkpoint_mode": mode}
    result = run_ok(**TINY, steps=21, warmup=0, checkpoint_dir=tmp_path, **options)
    assert steps_in(tmp_path) == [18, 20, 21]
    assert result.value("checkpoints") == 11
    assert result.value("checkpoint_stall_time") > 0


def test_a_kill_during_a_save_loses_nothing(tmp_path):
    flags = ["--model", "trivial", "--batch-size", 1, "--checkpoint-dir", tmp_path]
    run = start(
        "run", *flags, "--steps", 10**6, "--checkpoint-seconds", 0.001, "--checkpoint-keep", 1
    )
    wait_until(lambda: steps_in(tmp_path))
    other = cli("run", *flags, "--steps", 1)
    time.sleep(random.Random(0).random() / 10)
    run.kill()
    run.communicate()
    assert (other.returncode, "Another run is writing" in other.stderr) == (2, True)
    time.sleep(1)
    last = steps_in(tmp_path)[-1]
    assert f"Resumed from step {last:,}" in cli("run", *flags, "--steps", 1).stdout
    assert not list(tmp_path.glob(".*partial"))


def test_another_models_checkpoint_is_refused_and_kept(tmp_path):
    run_ok(**TINY, steps=1, warmup=0, checkpoint_dir=tmp_path)
    file = tmp_path / "step-000000001.safetensors"
    saved = file.read_bytes()
    with pytest.raises(trainmark.UsageError, match="different model: trivial"):
        run_ok(model="lenet", steps=1, warmup=0, checkpoint_dir=tmp_path)
    assert file.read_bytes() == saved
    file.write_bytes(saved[:-9])
    with pytest.raises(trainmark.UsageError, match="is damaged"):
        run_ok(**TINY, steps=1, checkpoint_dir=tmp_path)


def test_a_diverged_run_saves_nothing(tmp_path):
    done = cli(
        "run",
        *TINY_FLAGS,
        "--steps",
        50,
        "--weight-decay",
        1e30,
        "--checkpoint-dir",
        tmp_path,
        "--json",
    )
    assert json.loads(done.stdout)["status"] == "invalid"
    assert steps_in(tmp_path) == []
