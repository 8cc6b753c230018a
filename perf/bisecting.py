"""`trainmark bisect` over 32 commits of a small PyTorch model, one of which is 10% slower.

    python perf/bisecting.py [--trials 10] [--jobs N] [--seed 0] [OPTIONS OF BISECT]

Nearly all of the time is PyTorch's start-up, so each process measures only briefly. A trial
uses one core, and by default one trial runs on each.
"""

import argparse
import json
import os
import queue
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import print_header, print_row

COMMITS = 32
FAST_DEPTH, SLOW_DEPTH = 18, 20
MODEL = """# Revision {revision}
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        for _ in range({depth}):
            x = x + torch.tanh(super().forward(x))
        return x

def build():
    return Net(256, 256), (torch.randn(64, 256), torch.randint(256, (64,)))
"""
OPTIONS = "--model net.py:build --device cpu --threads 1 --warmup 5 --steps 60 --no-monitors"


def make_history(folder, slow):
    """The good commit and the 32 after it. Those from the index `slow` on are slower."""

    def git(*words):
        settings = ["-c", "user.name=perf", "-c", "user.email=perf@example.com"]
        return subprocess.check_output(["git", *settings, *words], cwd=folder, text=True)

    git("init", "--quiet")
    for revision in range(COMMITS + 1):
        depth = FAST_DEPTH if revision < slow else SLOW_DEPTH
        (folder / "net.py").write_text(MODEL.format(revision=revision, depth=depth))
        git("add", "net.py")
        git("commit", "--quiet", "--message", f"Revision {revision}")
    return git("rev-list", "--reverse", "HEAD").split()


def trial(slow, options):
    """The outcome, the pairs, the seconds and the speed of the commit that was named."""
    with tempfile.TemporaryDirectory() as scratch:
        commits = make_history(folder := Path(scratch), slow)
        words = [commits[0], commits[-1], *OPTIONS.split(), *options, "--results", "store"]
        started = time.monotonic()
        command = [sys.executable, "-m", "trainmark", "bisect", *words, "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds, pairs = time.monotonic() - started, len(list(folder.glob("store/2*"))) // 2
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    named = found["first_bad_commit"]
    outcome = "none" if not named else "right" if named == commits[slow] else "wrong"
    print(f"{slow}: {outcome}, {pairs} pairs, {seconds:.0f} s. {found['reason']}", file=sys.stderr)
    return outcome, pairs, seconds, named and found["comparison"]["ratio"]["value"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="Trials at once.")
    arguments, options = parser.parse_known_args()
    cores, free_cores = sorted(os.sched_getaffinity(0))[: arguments.jobs], queue.SimpleQueue()
    for core in cores:
        free_cores.put(core)

    def take_a_core():
        os.sched_setaffinity(0, [free_cores.get()])  # for this thread and what it starts

    rng = random.Random(arguments.seed)
    slow_commits = [rng.randint(1, COMMITS) for _ in range(arguments.trials)]
    with ThreadPoolExecutor(len(cores), initializer=take_a_core) as pool:
        trials = list(pool.map(lambda slow: trial(slow, options), slow_commits))
    outcomes, pairs, seconds, ratios = zip(*trials, strict=True)
    ratios = list(filter(None, ratios))
    print_header(
        *("Trials", "Right commit", "Wrong commit", "No commit"),
        *("Median pairs", "Median time", "Median ratio to its parent"),
    )
    print_row(
        len(trials),
        *map(outcomes.count, ("right", "wrong", "none")),
        f"{statistics.median(pairs):g}",
        f"{statistics.median(seconds):.0f} s",
        f"{statistics.median(ratios):.3f}" if ratios else "-",
    )
