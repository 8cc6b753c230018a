"""`results list` and `check` on large stores, and what a suite adds to a run: python perf/store.py

Arguments replace the sizes of the stores. 100,000 runs take about 2 GB of disk.
"""

import functools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from harness import alternate, print_header, print_row

import trainmark
from trainmark.store import new_id

COMMAND = [sys.executable, "-m", "trainmark"]
SUITE_RUNS = 20


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True)
    return [time.perf_counter() - start]


def fill(store, record, count, setups):
    rng, first = random.Random(0), datetime(2026, 1, 1)
    for index in range(count):
        name = new_id(first + timedelta(minutes=index))
        rate = rng.gauss(1000, 10) if index < count - 1 else 1000
        record["metrics"]["throughput"] |= {"value": rate, "low": rate - 10, "high": rate + 10}
        record["spec"]["batch_size"] = 1 + index % setups
        (store / name).mkdir(parents=True)
        text = json.dumps(record | {"id": name, "invocation": name}, indent=2)
        (store / name / "result.json").write_text(text)
        (store / name / "verdicts.json").write_text('[{"metric": "throughput", "verdict": "pass"}]')


def queries(scratch, counts):
    """A history is 1,000 runs, so with a setup for every 1,000, `check` goes through them all."""
    real = trainmark.run(model="lenet", batch_size=2, steps=20, results=scratch / "r", quiet=True)
    store, gates = scratch / "store", scratch / "gates.yaml"
    gates.write_text("gates: [{baseline: history}]")
    commands = {"results list": ["results", "list"], "check": ["check", "--gates", gates]}
    for count in counts:
        fill(store, real.to_dict(), count, setups := max(count // 1000, 1))
        for name, words in commands.items():
            query = functools.partial(seconds, *words, "--results", store)
            (first,), (later,) = query(), alternate({name: query}, rounds=5)[name]
            title = f"`{name}`, {count:,} runs of {setups} setups"
            print_row(title, f"{later:.2f} s ({first:.1f} s without an index)")
        shutil.rmtree(store)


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
        queries(Path(folder), list(map(int, sys.argv[1:])) or [10_000, 100_000])
