"""How often the 95% interval covers the true rate, through the real stopping rule."""

import argparse
import collections
import itertools
import math

import numpy as np

from trainmark.timing.stopping import LoopOptions, StoppingRule

CORRELATIONS = (0.0, 0.3, 0.6, 0.8, 0.9)
STEP_SECONDS = (0.005, 0.03, 0.1, 0.3, 1.0)


def step_times(rng, mean, correlation, spread, slow_start, count):
    """Log-normal AR(1) step times of a known mean, after a compile step and a slow start."""
    shocks = rng.standard_normal(count)
    shocks[1:] *= math.sqrt(1 - correlation**2)
    noise = np.fromiter(itertools.accumulate(shocks, lambda a, b: correlation * a + b), float)
    times = mean * np.exp(spread * noise - spread**2 / 2)
    if slow_start:
        times *= 1 + rng.uniform(0.3, 2) * np.exp(-np.arange(count) * mean / rng.uniform(0.1, 1))
    times[0] += 5
    return times


def measure(times, plan):
    """Feed the pacer as the loop would, and give its last reading."""
    stopping_rule, elapsed = StoppingRule(plan), np.concatenate([[0], np.cumsum(times)])
    while True:
        done, steps = stopping_rule.steps_done, stopping_rule.next_length()
        if stopping_rule.add(steps, steps, elapsed[done + steps] - elapsed[done]):
            return stopping_rule.reading


def coverage(series, seed):
    """Covered and total counts by correlation, by step time and in all. No interval is a miss."""
    counts = collections.defaultdict(lambda: np.zeros(2, int))
    for index in range(series):
        rng = np.random.default_rng([seed, index])
        mean, correlation = rng.choice(STEP_SECONDS), rng.choice(CORRELATIONS)
        spread, slow_start = rng.choice([0.02, 0.05, 0.15, 0.4]), rng.random() < 0.5
        times = step_times(rng, mean, correlation, spread, slow_start, int(90 / mean))
        interval = measure(times, LoopOptions(min_time=3, max_time=30)).interval
        covered = interval is not None and interval[0] <= 1 / mean <= interval[1]
        start = "slow start" if slow_start else "steady start"
        for key in ("all", start, f"correlation {correlation}", f"steps of {mean:.3f} s"):
            counts[key] += (covered, 1)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    print("| Series | Count | Covered |\n|---|---|---|")
    for key, (covered, total) in sorted(coverage(**vars(parser.parse_args())).items()):
        print(f"| {key} | {total} | {covered / total:.1%} |")
