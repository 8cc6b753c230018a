"""`results list` on large stores, and what a suite adds to a run: python perf/store.py"""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import alternate, print_header, print_row

import trainmark

COMMAND = [sys.executable, "-m", "trainmark"]
SUITE_RUNS = 20


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True)
    return [time.perf_counter() - start]


def fill(store, result, count):
    for index in range(count):
        name = f"20270101-000000-{index:09x}"
        (store / name).mkdir(parents=True)
        (store / name / "result.json").write_text(result.replace("THE-ID", name))


def listings(scratch):
    real = trainmark.run(model="lenet", steps=20, results=scratch / "real", quiet=True)
    result = json.dumps(real.to_dict() | {"id": "THE-ID"}, indent=2)
    for count in (10_000, 100_000):
        fill(scratch / "store", result, count)
        listing = functools.partial(seconds, "results", "list", "--results", scratch / "store")
        found = alternate({"list": listing}, rounds=3)
        print_row(f"`results list`, {count:,} runs", f"{found['list'][0]:.2f} s")
        shutil.rmtree(scratch / "store")


def suite(scratch):
    """Each run's wall_time spans its worker, from the start to the end."""
    file = scratch / "suite.yaml"
    seeds = list(range(SUITE_RUNS))
    run = {"benchmark": "train", "model": "trivial", "dataset": "cifar10", "steps": 3}
    file.write_text(json.dumps({"runs": [run | {"matrix": {"seed": seeds}}]}))
    (whole,) = seconds("suite", file, "--results", scratch / "suite")
    results = [json.loads(f.read_text()) for f in (scratch / "suite").glob("*/result.json")]
    workers = sum(result["metrics"]["wall_time"]["value"] for result in results)
    print_row("A suite, for each run beyond its worker", f"{(whole - workers) / SUITE_RUNS:.2f} s")


def expansion(scratch):
    file = scratch / "large.yaml"
    for count in (1_000, 10_000):
        run = {"benchmark": "train", "matrix": {"seed": list(range(count))}}
        file.write_text(json.dumps({"runs": [run]}))
        (taken,) = seconds("suite", file, "--dry-run")
        print_row(f"`suite --dry-run`, {count:,} runs", f"{taken:.2f} s")


if __name__ == "__main__":
    print_header("Measure", "Found")
    with tempfile.TemporaryDirectory() as folder:
        suite(Path(folder))
        expansion(Path(folder))
        listings(Path(folder))
