"""The same runs through the command line, the Python API and the tf_cnn_benchmarks front end.

Each cell has the samples a second, and the seconds that the whole command takes beyond its worker.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import print_header, print_row

from trainmark.data import make_dataset
from trainmark.spec.command_line import flags_for

WARMUP = 3
API = "import json, sys, trainmark; trainmark.run(**json.loads(sys.argv[1]))"
SMALL = {"model": "lenet", "batch_size": 32, "steps": 60}
IMAGES = {"model": "trivial", "batch_size": 32, "steps": 60}
CASES = {
    "`lenet`, batch 1": SMALL | {"batch_size": 1, "steps": 600},
    "`lenet`, batch 32": SMALL,
    "`lenet`, batch 1,024": SMALL | {"batch_size": 1024, "steps": 3},
    "`resnet50_v1`, batch 1": {"model": "resnet50_v1", "batch_size": 1, "steps": 8},
    "The same, forward only": {"model": "resnet50_v1", "batch_size": 1, "steps": 30}
    | {"forward_only": True},
    "`lenet` on JAX": SMALL | {"framework": "jax"},
    "`lenet` on TensorFlow": SMALL | {"framework": "tensorflow"},
    "`lenet` on MXNet": SMALL | {"framework": "mxnet"},
    "`trivial` on a folder": IMAGES | {"data": "folder"},
    "`trivial` on TFRecords": IMAGES | {"data": "tfrecords"},
    "`trivial` on CIFAR-10": IMAGES | {"data": "cifar10", "steps": 1000},
}


def commands(case):
    options = {"framework": "torch", "device": "cpu", "warmup": WARMUP} | case
    options |= {} if "forward_only" in case else {"optimizer": "sgd"}
    names = {"steps": "num_batches", "warmup": "num_warmup_batches", "data": "data_dir"}
    theirs = {names.get(key, key): value for key, value in options.items()}
    theirs |= {"model": case["model"].removesuffix("_v1"), "data_format": "NHWC"}
    theirs |= {"local_parameter_device": "cpu", "distortions": False}
    if "data" in case:
        theirs["data_name"] = "cifar10" if case["data"] == "cifar10" else "imagenet"
    return [
        ["-m", "trainmark", "run", *flags_for("train", options)],
        ["-c", API, json.dumps(options)],
        ["-m", "trainmark.tf_cnn", *(f"--{key}={value}" for key, value in theirs.items())],
    ]


def cell(command, folder):
    with tempfile.TemporaryDirectory() as store:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | {"TRAINMARK_RESULTS": store},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        assert done.returncode == 0, done.stderr
        metrics = json.loads(next(Path(store).glob("*/result.json")).read_text())["metrics"]
    rate, worker = (metrics[name]["value"] for name in ("throughput", "wall_time"))
    return f"{rate:,.{2 * (rate < 100)}f}; {seconds - worker:.2f} s"


def make_data(folder):
    for kind in ("folder", "tfrecords"):
        make_dataset(folder / kind, format=kind, images=256, validation_images=0, classes=10)
    (folder / "cifar10").mkdir()
    rows = np.random.default_rng(0).integers(10, size=(2000, 3073), dtype=np.uint8)
    for number in range(1, 6):
        rows.tofile(folder / "cifar10" / f"data_batch_{number}.bin")


if __name__ == "__main__":
    print_header("Run", "Command line", "Python", "tf_cnn_benchmarks")
    with tempfile.TemporaryDirectory() as scratch:
        make_data(Path(scratch))
        for title, case in CASES.items():
            print_row(title, *(cell(command, scratch) for command in commands(case)))
