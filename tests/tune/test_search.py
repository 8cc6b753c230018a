"""The search, on made-up machines whose best settings are known."""

import dataclasses
import math
import random
from types import SimpleNamespace

import pytest

from trainmark import Result, UsageError
from trainmark.core.errors import RunError
from trainmark.core.events import Block, Paused, ProcessStarted, ignore_event
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.tune import trials
from trainmark.tune.language import BLOCK_SETTINGS
from trainmark.tune.search import SETTINGS, Search, alternatives, free_settings, speedup
from trainmark.tune.trials import Trial, Trials, hopeless_rate

START = {"batch_size": 32, "precision": "fp32", "layout": "channels_last", "compile": False}
START |= {"threads": 4, "loader_threads": 8, "device": "cpu", "devices": 1, "image_size": 32}


class Machine:
    """Stands in for Trials. `speed` gives a rate, or the status of a failure."""

    def __init__(self, speed, budget=10_000, seconds=lambda spec: 5, can_take_turns=True):
        self.can_take_turns = can_take_turns
        self.speed, self.seconds, self.remaining, self.spent = speed, seconds, budget, 0

    def run(self, changes, limit, to_beat=None):
        spec = Plan().record(TrainSpec()) | START | changes
        outcome, seconds = self.speed(spec), self.seconds(spec)
        if seconds > limit:
            outcome, seconds = "timeout", limit
        self.remaining, self.spent = self.remaining - seconds, self.spent + seconds
        status, rate = (outcome, None) if isinstance(outcome, str) else ("ok", outcome)
        facts = {"machine": {"usable_cores": 8, "memory": 2**40, "memory_limit": None}}
        facts |= {"spec": spec, "requested": spec, "data": {"format": "folder"}}
        result = Result(id="", started="", benchmark="train", status=status, **facts)
        return Trial(changes, status, seconds, rate, result=result)

    def run_by_turns(self, one, other, limit):
        return [self.run(changes, limit) for changes in (one, other) if self.can_take_turns]


def searched(machine, free=tuple(SETTINGS)):
    search = Search(machine, free)
    search.run()
    return search


def peaked_at(best, noise=lambda: 1):
    def speed(spec):
        def distance(name):
            if type(best[name]) is int:
                return abs(math.log2(spec[name] / best[name]))
            return spec[name] != best[name]

        return 1000 * 0.8 ** sum(map(distance, best)) * noise()

    return speed


def random_peak(rng):
    return {
        "batch_size": 2 ** rng.randrange(10),
        "threads": 2 ** rng.randrange(4),
        "loader_threads": 2 ** rng.randrange(5),
        "precision": rng.choice(["fp32", "bf16"]),
        "layout": rng.choice(["channels_last", "channels_first"]),
        "compile": rng.random() < 0.5,
    }


def test_it_finds_the_peak_under_noise_and_leaves_fixed_settings_alone():
    rng = random.Random(0)
    for _ in range(20):
        peak, free = random_peak(rng), rng.sample(list(random_peak(rng)), 4)
        search = searched(Machine(peaked_at(peak, lambda: rng.gauss(1, 0.03))), free)
        assert search.best.changes == {n: peak[n] for n in free if peak[n] != START[n]}
        assert search.is_complete
        assert all(set(trial.changes) <= set(free) for trial in search.history)


def test_the_budget_always_leaves_time_to_measure_again():
    rng, cut = random.Random(1), 0
    for _ in range(60):
        machine = Machine(
            peaked_at(random_peak(rng)),
            rng.uniform(12, 200),
            lambda spec: 4 + spec["batch_size"] / 32 + 40 * spec["compile"],
        )
        search = searched(machine)
        sides = {id(side): side.seconds for side in (search.start, search.best)}
        assert machine.remaining >= sum(sides.values())
        cut += not search.is_complete
    assert cut > 10


@pytest.mark.parametrize("most", [4, 128])
def test_it_stops_below_the_batch_that_does_not_fit(most):
    machine = Machine(lambda s: "out_of_memory" if s["batch_size"] > most else s["batch_size"])
    assert searched(machine).best.changes == {"batch_size": most}


LLAMA = {"model": "llama3_1b", "sequence_length": 1024, "image_size": None, "batch_size": 4}


class LanguageMachine(Machine):
    def __init__(self, speed, **start):
        super().__init__(speed)
        self.start = LLAMA | start

    def run(self, changes, limit, to_beat=None):
        trial = super().run(self.start | changes, limit, to_beat)
        return dataclasses.replace(trial, changes=changes)


def test_recomputation_is_tried_only_to_fit_a_larger_batch():
    def speed(spec, most):
        level = ["none", "selective", "full"].index(spec["activation_checkpointing"])
        batch = spec["batch_size"]
        return "out_of_memory" if batch > most * 2**level else min(batch, 16) * 0.8**level

    free = ["batch_size", "activation_checkpointing", "strategy", "tensor_parallel"]
    best = searched(LanguageMachine(lambda spec: speed(spec, 8)), free).best
    assert best.changes == {"batch_size": 16, "activation_checkpointing": "selective"}
    roomy = searched(LanguageMachine(lambda spec: speed(spec, 64)), free)
    assert {key for trial in roomy.history for key in trial.changes} == {"batch_size"}


def test_a_fixed_batch_that_does_not_fit_is_sharded_and_then_recomputed():
    wanted = {"strategy": "sharded", "activation_checkpointing": "full"}
    machine = LanguageMachine(lambda s: 1 if wanted.items() <= s.items() else "out_of_memory")
    machine.start["devices"] = 2
    assert searched(machine, list(wanted)).best.changes == wanted


def test_tensor_parallelism_keeps_the_jobs_batch_and_stays_within_a_host():
    def speed(spec):
        return spec["tensor_parallel"] * (2 if spec["strategy"] == "hybrid_sharded" else 1)

    machine = LanguageMachine(speed, devices=4, hosts_count=2)
    best = searched(machine, ["strategy", "tensor_parallel"]).best
    assert best.changes == {"strategy": "hybrid_sharded", "tensor_parallel": 4, "batch_size": 16}


@pytest.mark.parametrize(
    ("name", "major", "length", "is_tried"),
    [
        ("NVIDIA H200", 9, 1024, True),
        ("NVIDIA L4", 8, 1024, True),
        ("NVIDIA A10", 8, 1024, False),
        ("NVIDIA H200", 9, None, False),
    ],
)
def test_fp8_is_tried_only_where_it_can_run(name, major, length, is_tried):
    spec = {"framework": "torch", "device": "gpu", "precision": "bf16", "sequence_length": length}
    facts = {"machine": {"gpu": {"name": name, "compute_capability": major}}, "requested": spec}
    result = Result(id="", started="", benchmark="train", status="ok", spec=spec, **facts)
    assert ("fp8" in alternatives("precision", result)) == is_tried


def test_only_a_pytorch_language_models_open_settings_are_searched():
    def free(**options):
        return set(free_settings(TrainSpec(**options), options)) & set(BLOCK_SETTINGS)

    assert free(model="hf:org/name") == free(model="GPT2", lora=8) == set(BLOCK_SETTINGS)
    assert free(model="gpt2", batch_size=8, strategy="allreduce") == {"activation_checkpointing"}
    assert not free(model="resnet50") | free(model="gpt2", framework="jax")


@pytest.mark.parametrize(("rematch", "can_take_turns"), [(0.9, False), (1.0, True)])
def test_a_lucky_trial_loses_its_rematch(rematch, can_take_turns):
    luck = iter([1.0, 1.1, rematch, 1.0])
    machine = Machine(lambda _: next(luck), can_take_turns=can_take_turns)
    assert searched(machine, ["layout"]).best.changes == {}


def test_without_a_start_there_is_no_search():
    with pytest.raises(RunError, match="out_of_memory"):
        searched(Machine(lambda _: "out_of_memory"), ["threads"])
    for budget in (3, 8):
        with pytest.raises(UsageError, match="--budget is too short"):
            searched(Machine(lambda _: 1, budget))


def test_what_the_user_gave_is_not_free():
    asked = TrainSpec(batch_size=8, compile=False, layout="auto", env={"OMP_NUM_THREADS": 1})
    assert free_settings(asked) == ["precision", "loader_threads", "layout"]


def test_a_slow_start_is_not_hopeless():
    def blocks(*seconds):
        return [Block(phase="settling", steps=1, work=1, seconds=each) for each in seconds]

    assert hopeless_rate(blocks(9, 9, 1, 1), 1, least_seconds=1) is None
    assert hopeless_rate(blocks(2, 2, 2, 2), 1, least_seconds=9) is None
    assert hopeless_rate(blocks(2, 2, 2, 2), 1, least_seconds=1) == 0.5


def test_the_speedups_interval_covers_the_truth():
    rng, covered = random.Random(2), 0
    for _ in range(1000):
        count = rng.choice([2, 3, 4])
        sides = [[m * rng.lognormvariate(0, 0.05) for _ in range(count)] for m in (1, 1.2)]
        ratio = speedup(*sides)
        covered += ratio["low"] <= 1.2 <= ratio["high"]
    assert 930 <= covered <= 970


def test_a_pause_uses_none_of_the_budget(monkeypatch):
    now = 0.0

    def run_spec(spec, store, listener):
        nonlocal now
        listener(ProcessStarted())
        now += 105
        listener(Paused(100))
        return [Result(id="", started="", benchmark="train", status="ok", spec={}, requested={})]

    monkeypatch.setattr(trials, "run_spec", run_spec)
    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=lambda: now))
    budget = Trials(TrainSpec(), 60, ignore_event)
    assert (budget.run({}, None).seconds, budget.remaining) == (5, 55)
