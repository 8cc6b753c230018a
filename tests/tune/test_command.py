"""`trainmark tune`, for real."""

import json
import shlex

import pytest
import sshd
from support import cli

FIXED = ["--precision", "fp32", "--no-compile", "--threads", 1]

# The default batch is 8. A step takes as long at any size, and 32 does not fit.
MODEL = """
import time
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        if len(x) > 16:
            raise MemoryError
        time.sleep(0.1)
        return super().forward(x)

def build(batch_size):
    return Model(4, 3), (torch.randn(batch_size, 4), torch.randint(3, (batch_size,)))
"""


def test_it_finds_the_largest_batch_that_fits_and_stores_only_that(model_file, store):
    flags = ["--model", model_file(MODEL), *FIXED, "--steps", 2, "--warmup", 1, "--repeats", 1]
    done = cli("tune", *flags, "--budget", 3600, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [each["status"] for each in found["trials"]] == ["ok", "ok", "out_of_memory"]
    assert (found["changes"], found["changes_work"]) == ({"batch_size": 16}, ["batch_size"])
    assert found["speedup"]["value"] > 1
    assert any("changes the batch size" in note for note in found["notes"])
    assert "--batch-size 16" in found["command"]
    assert [folder.name for folder in store.glob("[0-9]*")] == [found["result"]["id"]]
    assert found["result"]["spec"]["batch_size"] == 16


@pytest.mark.slow
def test_losers_are_dropped_over_ssh_and_the_command_runs(model_file, tmp_path):
    model = model_file(MODEL.replace("sleep(0.1)", "sleep(0.02 if len(x) == 8 else 0.2)"))
    flags = ["--model", model, *FIXED, "--steps", 20, "--warmup", 1, "--repeats", 1]
    with sshd.serving(tmp_path / "ssh") as hosts:
        shown = cli("tune", *flags, *hosts.flags(0), "--budget", 3600).stdout
        assert shown.count("dropped early") == 2
        assert "No trial was faster than the starting point" in shown
        _, *command = shlex.split(shown.splitlines()[-1])
        again = json.loads(cli(*command, "--json").stdout)["spec"]
    assert (again["batch_size"], again["host"]) == (8, hosts.addresses)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--budget", "nan"], "--budget must be"),
        (["--model", "resnet5"], "Did you mean"),
        (["--checkpoint-dir", "saved"], "--checkpoint-dir"),
    ],
)
def test_bad_input_is_refused(flags, expected, store):
    done = cli("tune", *flags)
    assert (done.returncode, expected in done.stderr) == (2, True), done.stderr
    assert not list(store.glob("*/result.json"))
