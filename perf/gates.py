"""How often gates and comparisons are wrong.

    python perf/gates.py [default_gates] [simulated] [--share 0.1]

`--share` runs only that share of the trials.
"""

import argparse
import functools
import itertools
import math
import os
import random
import statistics
import sys
from collections import Counter

import numpy as np
from harness import print_header, print_row
from scipy.signal import lfilter

from trainmark.compare.comparison import Question
from trainmark.compare.fleet import compare_fleet, fleet_verdict
from trainmark.compare.pairs import run_pairs
from trainmark.core.result import Metric, Result
from trainmark.gates.judge import judge
from trainmark.gates.model import Gate, Relative
from trainmark.store import Store

COMMAND = [sys.executable, "-m", "trainmark"]
NOWHERE = Store(os.devnull)
IDS = (f"20270101-000000-{number:09x}" for number in itertools.count())


def correlated(rng, shape, deviation, rho):
    """A stationary AR(1) series along the last axis."""
    shocks = rng.normal(0, deviation, shape)
    shocks[..., 1:] *= math.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], shocks)


class Machine:
    """Gives one process's rate after another.

    Each has 100 steps with 5% noise, correlated by 0.8, and an offset of its own that is
    correlated by 0.3 with the one before.
    """

    def __init__(self, rng, noise, count, drift=0.0, rho=0.3):
        steps = np.exp(correlated(rng, (count, 100), 0.05, 0.8)).mean(axis=1)
        offsets = correlated(rng, (count,), noise, rho) - drift * np.arange(count)
        self._rates = iter((1000 * np.exp(offsets) / steps).tolist())

    def run(self, repeats, speed=1.0, name="one", **fields):
        rates = [speed * next(self._rates) for _ in range(repeats)]
        return result_of(rates, name, **fields)


def result_of(rates, name, **fields):
    interval = "between_runs" if len(rates) > 1 else None
    rate = Metric(statistics.harmonic_mean(rates), "images/s", "higher", interval=interval)
    return Result(
        id=next(IDS),
        started="",
        benchmark="train",
        status="ok",
        spec={"model": name},
        requested={},
        metrics={"throughput": rate},
        repeats=[{"throughput": each} for each in rates],
        **fields,
    )


def gate_trial(rng, history, gates, noise, speed=1.0, wanders=True, tolerance=0.03):
    """A suite's run of 5 processes, with any reruns. `speed` is that of the first gate's run."""
    rules, results, stored, reruns = [], [], [], {}
    for name in map(str, range(gates)):
        machine = Machine(rng, noise, count=140, rho=0.3 * wanders)
        # Each day has an offset too, of a third of a process's, which repeats cannot average out.
        *days, today = np.exp(correlated(rng, (21,), wanders * noise / 3, 0.3)).tolist()
        if history:
            stored += [machine.run(5, day, name) for day in days]
            rule = Relative(None, tolerance)
        else:
            rule = Relative((machine.run(20, days[-1], name),), tolerance)
        rules.append(Gate(name, "throughput", rule, {"model": (name,)}))
        today *= speed if name == "0" else 1.0
        reruns[name] = machine, today
        results.append(machine.run(5, today, name))

    def again(result, repeats):
        machine, level = reruns[name := result.spec.model]
        return machine.run(repeats, level, name)

    outcome = judge(results, rules, NOWHERE, print, again, stored)
    return outcome.verdict, [each.verdict for each in outcome.judgements]


def single_trial(rng, gates, speeds=(1.0,)):
    """`check` of single processes, 3% apart. The first gate's 20 runs are followed by `speeds`."""
    rules, results, stored = [], [], []
    for name in map(str, range(gates)):
        levels = np.array([1.0] * 20 + list(speeds if name == "0" else [1.0]))
        rates = 1000 * levels * np.exp(rng.normal(0, 0.03, len(levels)))
        *earlier, new = (result_of([rate], name) for rate in rates.tolist())
        rules.append(Gate(name, "throughput", Relative(), {"model": (name,)}))
        stored += earlier
        results.append(new)
    return judge(results, rules, NOWHERE, print, None, stored).verdict


def ab_trial(rng, noise, speed=1.0, pairs=20):
    """The machine slows by 0.5% with every process."""
    machine = Machine(rng, noise, drift=0.005, count=2 * pairs)
    found = run_pairs(
        lambda side, _: machine.run(1, speed if side == "b" else 1.0),
        Question(),
        lambda done: done < pairs,
        random.Random(int(rng.integers(2**32))),
    )
    return found.verdict, [found.verdict]


def fleet_trial(rng, hosts, noise, speed=1.0):
    runs = [
        Machine(rng, noise, count=5).run(
            5, 1.0 if host else speed, machine={"hostname": f"h{host}"}
        )
        for host in range(hosts)
    ]
    verdict = fleet_verdict(compare_fleet(runs, Question()))
    return verdict, [verdict]


def default_gates(share):
    """Gates without a tolerance, at 3% noise."""

    def suite_trial(rng, gates, speeds, history):
        return gate_trial(rng, history, gates, 0.03, *speeds, tolerance=None)[0]

    kinds = {
        "History, single processes": single_trial,
        "History, a suite with reruns": functools.partial(suite_trial, history=True),
        "Baseline, a suite with reruns": functools.partial(suite_trial, history=False),
    }
    changes = {"None": [1.0], "One gate 15% slower": [0.85]}
    rows = list(itertools.product(kinds, changes, (1, 40)))
    lasting = {
        "5% slower for 10 runs": [0.95] * 10,
        "5% slower for 30 runs": [0.95] * 30,
        "0.5% slower in each of 30 runs": 0.995 ** np.arange(1, 31),
    }
    rows += [("History, single processes", change, 1) for change in lasting]
    print_header("No tolerance", "Change", "Gates", "Trials", "Green", "Inconclusive", "Fail")
    for seed, (kind, change, gates) in enumerate(rows):
        rng, count = np.random.default_rng(seed), math.ceil((1000 if gates == 1 else 200) * share)
        found = Counter(kinds[kind](rng, gates, (changes | lasting)[change]) for _ in range(count))
        assert not found["error"]
        shares = (f"{found[each] / count:.1%}" for each in ("pass", "inconclusive", "fail"))
        print_row(kind, change, gates, count, *shares)


def simulated(share):
    rows = []
    for noise, (kind, history) in itertools.product(
        (0.01, 0.03), (("baseline", 0), ("history", 1))
    ):
        rows += [
            (f"One {kind} gate, no change", noise, 1000, gate_trial, (history, 1, noise)),
            (f"40 {kind} gates, no change", noise, 200, gate_trial, (history, 40, noise)),
        ]
    rows += [("A/B, no change", noise, 1000, ab_trial, (noise,)) for noise in (0.01, 0.03)]
    rows += [(f"Fleet of {n}, all alike", 0.03, 500, fleet_trial, (n, 0.03)) for n in (3, 40)]
    for speed, change in ((0.97, "slower by just the tolerance"), (0.9, "10% slower")):
        rows += [
            (f"One baseline gate, {change}", 0.03, 1000, gate_trial, (0, 1, 0.03, speed)),
            (f"One history gate, {change}", 0.03, 1000, gate_trial, (1, 1, 0.03, speed)),
            (f"A/B within 20 pairs, {change}", 0.03, 1000, ab_trial, (0.03, speed)),
        ]
    title = "One baseline gate, slower by just the tolerance, with independent processes"
    rows += [(title, 0.03, 1000, gate_trial, (0, 1, 0.03, 0.97, False))]
    rows += [("Fleet of 3, one 20% slower", 0.03, 500, fleet_trial, (3, 0.03, 0.8))]
    print_header(
        "3% tolerance", "Noise", "Trials", "Fail", "Inconclusive", "Inconclusive, each gate"
    )
    for seed, (title, noise, trials, trial, arguments) in enumerate(rows):
        rng, count = np.random.default_rng(seed), math.ceil(trials * share)
        whole, each = zip(*(trial(rng, *arguments) for _ in range(count)), strict=True)
        verdicts, gates = Counter(whole), Counter(itertools.chain(*each))
        assert not verdicts["error"]
        shares = [verdicts["fail"] / count, verdicts["inconclusive"] / count]
        shares.append(gates["inconclusive"] / gates.total())
        print_row(title, f"{noise:.0%}", count, *(f"{each:.1%}" for each in shares))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (default_gates, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=parts.get, default=[default_gates, simulated])
    parser.add_argument("--share", type=float, default=1.0)
    arguments = parser.parse_args()
    if None in arguments.parts:
        parser.error(f"The parts are {', '.join(parts)}.")
    for part in arguments.parts:
        part(arguments.share)
        print()
