"""How often gates and comparisons are wrong, and how fast `check` is.

    python perf/gates.py [simulated] [store] [--share 0.1]

`--share` runs only that share of the trials.
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from scipy.signal import lfilter

import trainmark
from trainmark.compare.comparison import Question
from trainmark.compare.fleet import compare_fleet, fleet_verdict
from trainmark.compare.pairs import run_pairs
from trainmark.core.result import Metric, Result
from trainmark.gates.judge import judge
from trainmark.gates.model import Gate, Relative
from trainmark.store import Store, new_id, write_verdicts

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
        interval = "between_runs" if repeats > 1 else None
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


def gate_trial(rng, history, gates, noise, speed=1.0, wanders=True):
    """A suite's run of 5 processes, with any reruns."""
    rules, results, stored, reruns = [], [], [], {}
    for name in map(str, range(gates)):
        machine = Machine(rng, noise, count=140, rho=0.3 * wanders)
        # Each day has an offset too, of a third of a process's, which repeats cannot average out.
        *days, today = np.exp(correlated(rng, (21,), wanders * noise / 3, 0.3)).tolist()
        if history:
            stored += [machine.run(5, day, name) for day in days]
            rule = Relative()
        else:
            rule = Relative((machine.run(20, days[-1], name),))
        rules.append(Gate(name, "throughput", rule, {"model": (name,)}))
        reruns[name] = machine, speed * today
        results.append(machine.run(5, speed * today, name))

    def again(result, repeats):
        machine, level = reruns[name := result.spec.model]
        return machine.run(repeats, level, name)

    outcome = judge(results, rules, NOWHERE, print, again, stored)
    return outcome.verdict, [each.verdict for each in outcome.judgements]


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
    print_header("Simulated", "Noise", "Trials", "Fail", "Inconclusive", "Inconclusive, each gate")
    for seed, (title, noise, trials, trial, arguments) in enumerate(rows):
        rng, count = np.random.default_rng(seed), math.ceil(trials * share)
        whole, each = zip(*(trial(rng, *arguments) for _ in range(count)), strict=True)
        verdicts, gates = Counter(whole), Counter(itertools.chain(*each))
        assert not verdicts["error"]
        shares = [verdicts["fail"] / count, verdicts["inconclusive"] / count]
        shares.append(gates["inconclusive"] / gates.total())
        print_row(title, f"{noise:.0%}", count, *(f"{each:.1%}" for each in shares))


def store(share):
    """Copies of a real run, with its monitors. A rare setup makes `check` read every one."""
    count = math.ceil(10_000 * share)
    print_header(f"`check` with a history gate, on {count:,} runs", "Median of 5", "Slowest")
    with tempfile.TemporaryDirectory() as folder:
        real = trainmark.run(model="trivial", batch_size=2, steps=20, results=folder, quiet=True)
    many = math.ceil(100 * share)  # so that each keeps a history
    for title, setups in (("All alike", 1), (f"Of {many} setups", many)):
        with tempfile.TemporaryDirectory() as folder:
            gates, times = Path(folder, "gates.yaml"), []
            gates.write_text("gates: [{baseline: history}, {min: {'>=1.0': 1}}]")
            fill(Path(folder), real.to_dict(), count, setups)
            for _ in range(5):
                start = time.perf_counter()
                check = [*COMMAND, "check", "--gates", gates, "--results", folder]
                subprocess.run(check, check=True, capture_output=True)
                times.append(time.perf_counter() - start)
        print_row(title, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s")


def fill(path, record, count, setups):
    rng, first = np.random.default_rng(0), datetime(2026, 1, 1)
    for index in range(count):
        name = new_id(first + timedelta(minutes=index))
        record["metrics"]["throughput"] |= {"value": rng.normal(1000, 2), "low": 990, "high": 1010}
        record["spec"]["batch_size"] = 1 + index % setups
        (path / name).mkdir()
        text = json.dumps(record | {"id": name, "invocation": name}, indent=2)
        (path / name / "result.json").write_text(text)
        write_verdicts(path / name, [{"metric": "throughput", "verdict": "pass"}])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simulated, store)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=parts.get, default=[simulated, store])
    parser.add_argument("--share", type=float, default=1.0)
    arguments = parser.parse_args()
    if None in arguments.parts:
        parser.error(f"The parts are {', '.join(parts)}.")
    for part in arguments.parts:
        part(arguments.share)
        print()
