"""Ways to run trainmark from tests."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest

import trainmark

COMMAND = [sys.executable, "-m", "trainmark"]

# MXNet's environment is downloaded on first use, so its cases are all slow ones.
FRAMEWORKS = ["torch", "jax", "tensorflow", pytest.param("mxnet", marks=pytest.mark.slow)]
SLOW_BUT_TORCH = ["torch"] + [
    pytest.param(name, marks=pytest.mark.slow) for name in ("jax", "tensorflow", "mxnet")
]

TINY = {"model": "trivial", "dataset": "cifar10", "batch_size": 4}
TINY_FLAGS = ["--model", "trivial", "--dataset", "cifar10", "--batch-size", "4"]


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **pipes)


def run_ok(benchmark="train", **options):
    result = trainmark.run(benchmark, quiet=True, **options)
    assert result.status == "ok", result.error
    return result


def events_of(store, run_id="*"):
    lines = [line for file in store.glob(f"{run_id}/events.jsonl") for line in file.open()]
    return [json.loads(line) for line in lines if line.endswith("\n")]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def module_with(statement):
    """A model file that runs `statement` in each training step, whose count is `self.steps`."""
    return f"""
import itertools, os, signal, subprocess, sys, time
import torch

class Model(torch.nn.Linear):
    steps, passes = 0, itertools.count()

    def forward(self, x):
        if self.training and next(self.passes):  # the first is an untimed trial
            self.steps += 1
            {statement}
        return super().forward(x)

def build():
    return Model(4, 3), (torch.randn(8, 4), torch.randint(3, (8,)))
"""
