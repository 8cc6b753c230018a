"""A/B comparisons by turns, of a real PyTorch model: how often, how soon and how well they decide.

    python perf/turns.py [same] [slowdown] [width] [bias] [--trials N] [--released PATH]

Every row needs an idle machine. `width` needs the source tree of a2caf19, and reuses the pairs of
`same`, which is the same work beside the same neighbour. A trial takes about a minute and a half,
`width` 4 minutes and `bias` 5.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import alternate, ours, print_header, print_row

from trainmark.compare.comparison import Question, compare_pairs
from trainmark.compare.pairs import FINAL_ALPHA
from trainmark.data import make_dataset
from trainmark.runner.turns import paired_rate
from trainmark.store import read_result

# `slower` has a ninth more layers, so it is 10% slower.
MODEL = """
import torch

class Network(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.01 * layer(x).tanh()
        return x

def build(batch_size, depth=18):
    return Network(depth), (torch.randn(batch_size, 256), torch.randint(256, (batch_size,)))

def slower(batch_size):
    return build(batch_size, 20)
"""

# Busy and then idle, for 1 to 8 s each. All copies keep the same times.
NEIGHBOUR = """
import itertools, os, random, time
rng, end, parent = random.Random(0), time.monotonic(), os.getppid()
for busy in itertools.cycle((True, False)):
    end += rng.uniform(1, 8)
    time.sleep(0 if busy else max(0, end - time.monotonic()))
    while time.monotonic() < end:
        pass
    if os.getppid() != parent:
        break
"""

WORK = {"model": "net.py:build", "batch_size": 128, "device": "cpu"}
VERDICTS = ("pass", "fail", "inconclusive")


class Trial(NamedTuple):
    found: dict
    seconds: float


unchanged: list[Trial] = []  # the A/A comparisons so far


@contextlib.contextmanager
def neighbours():
    started = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def flags(options):
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())


def compare(a, b, tolerance, budget, source=None):
    command = [sys.executable, "-m", "trainmark", "compare", "--a", flags(a), "--b", flags(b)]
    command += ["--tolerance", tolerance, "--budget", str(budget), "--results", "store", "--json"]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    start = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode in (0, 1, 4), done.stdout + done.stderr
    found, seconds = json.loads(done.stdout), time.monotonic() - start
    assert source or found["pairs_by_turns"] == found["pairs"], found
    print(found["verdict"], found["pairs"], found["ratio"], f"{seconds:.0f} s", file=sys.stderr)
    return Trial(found, seconds)


def print_verdicts(title, trials):
    verdicts = Counter(found["verdict"] for found, _ in trials)
    medians = ("Median time", "Median pairs", "Median ratio")
    print_header("Beside a neighbour", "Trials", *map(str.title, VERDICTS), *medians)
    print_row(
        title,
        len(trials),
        *(verdicts[each] for each in VERDICTS),
        f"{statistics.median(seconds for _, seconds in trials):.0f} s",
        f"{statistics.median(found['pairs'] for found, _ in trials):g}",
        f"{statistics.median(found['ratio']['value'] for found, _ in trials):.3f}",
    )


def same(options):
    with neighbours():
        unchanged.extend(compare(WORK, WORK, "5%", options.budget) for _ in range(options.trials))
    print_verdicts(f"No change, at 5% tolerance in {options.budget:g} s", unchanged)


def slowdown(options):
    slower = WORK | {"model": "net.py:slower"}
    with neighbours():
        trials = [compare(WORK, slower, "3%", options.budget) for _ in range(options.trials)]
    print_verdicts(f"10% slower, at 3% tolerance in {options.budget:g} s", trials)


def unchanged_pairs(budget):
    """Each A/A pair in order, with its share of its command's time."""
    while True:
        found, seconds = unchanged.pop(0) if unchanged else compare(WORK, WORK, "0%", budget)
        for names in zip(found["a"]["runs"], found["b"]["runs"], strict=True):
            runs = [read_result(Path("store", name)) for name in names]
            paired = [replace(r, metrics=r.metrics | {"throughput": paired_rate(r)}) for r in runs]
            yield paired, seconds / found["pairs"]


def width(options):
    """The final interval, after as long as the release took."""
    supply, pairs, spent, each = unchanged_pairs(options.budget), [], 0.0, 0.0
    with neighbours():
        old, seconds = compare(WORK, WORK, "0%", options.budget, options.released / "src")
        while spent + each <= seconds:
            pair, each = next(supply)
            pairs, spent = [*pairs, pair], spent + each
    new = vars(compare_pairs(*zip(*pairs, strict=True), Question(), FINAL_ALPHA).ratio)
    rows = ("a2caf19", seconds, old["pairs"], old["ratio"]), ("Turns", spent, len(pairs), new)
    widths = [ratio["low"] and math.log(ratio["high"] / ratio["low"]) for *_, ratio in rows]
    print_header("A/A beside a neighbour", "Time", "Pairs", "Interval", "Width against a2caf19's")
    for (title, took, count, ratio), own in zip(rows, widths, strict=True):
        interval = f"{ratio['low']:.3f} to {ratio['high']:.3f}" if own else "Too few pairs"
        share = f"{own / widths[0]:.2f}" if all(widths) else ""
        print_row(title, f"{took:.0f} s", count, interval, share)


def bias(options):
    """Whole runs go in the order ABBA, so that they are a fair reference."""
    make_dataset(Path("photos"), format="folder", images=256, validation_images=8, classes=4)
    loading = WORK | {"model": "trivial", "data": "photos", "image_size": 64, "batch_size": 16}
    loading |= {"threads": 1}
    cases = {
        "1 thread against 2": (WORK | {"threads": 2}, WORK | {"threads": 1}),
        "Batch 32 against 128": (WORK, WORK | {"batch_size": 32}),
        "A starved loader, 1 thread against 2": [loading | {"loader_threads": n} for n in (2, 1)],
    }
    seconds = options.budget / 24
    print_header("Known difference", "By turns", f"Whole runs of {seconds:g} s", "Turns are off by")
    for title, (a, b) in cases.items():
        by_turns = compare(a, b, "3%", options.budget / 6).found["ratio"]["value"]
        length = {"min_time": seconds, "max_time": seconds}
        runs = {side: partial(ours, **o | length) for side, o in (("a", a), ("b", b))}
        rates = alternate(runs, 2)
        whole = rates["b"][0] / rates["a"][0]
        print_row(title, f"{by_turns:.3f}", f"{whole:.3f}", f"{by_turns / whole - 1:+.1%}")


if __name__ == "__main__":
    rows = {row.__name__: row for row in (same, slowdown, width, bias)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=rows.get, default=list(rows.values()))
    parser.add_argument("--trials", type=int, default=10, help="Of `same` and `slowdown`.")
    parser.add_argument("--released", type=lambda path: Path(path).resolve())
    parser.add_argument("--budget", type=float, default=240, help="Of a comparison, in seconds.")
    arguments = parser.parse_args()
    if None in arguments.rows:
        parser.error(f"The rows are {', '.join(rows)}.")
    if width in arguments.rows and not (
        arguments.released and (arguments.released / "src").is_dir()
    ):
        parser.error("`width` needs --released, the folder that holds a2caf19's src.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("net.py").write_text(MODEL)
        for row in arguments.rows:
            row(arguments)
            print()
