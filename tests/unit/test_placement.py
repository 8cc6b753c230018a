import dataclasses
import math
import random

import pytest

from trainmark import UsageError
from trainmark.agent.placement import place
from trainmark.core.result import Machine
from trainmark.spec.notation import parse_ranges
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.training.balance import balance

EIGHT = Machine.of({"gpus": [{"uuid": f"GPU-{index}"} for index in range(8)]})


def spec_and_plan(**options):
    own = {
        key: options.pop(key) for key in {"device_index", "local_size", "local_rank"} & {*options}
    }
    spec = TrainSpec(**options)
    return spec, dataclasses.replace(Plan.for_spec(spec), **own)


@pytest.mark.parametrize(
    ("options", "inherited", "visible"),
    [
        ({"gpus": "5,3"}, None, "GPU-5,GPU-3"),
        ({"devices": 2}, None, "GPU-0,GPU-1"),
        ({"devices": "all"}, "7,6,1", "7,6,1"),
        ({"gpus": 1}, "7,6", "6"),
        ({"each_device": True, "device_index": 7}, None, "GPU-7"),
        ({"local_size": 4, "local_rank": 3, "devices": 2}, None, "GPU-6,GPU-7"),
        ({"local_size": 4, "local_rank": 3}, "2", "2"),
    ],
)
def test_which_gpus_a_host_uses(options, inherited, visible):
    environment = {"CUDA_VISIBLE_DEVICES": inherited} if inherited else {}
    placed = place(*spec_and_plan(**options), True, EIGHT, environment)
    assert placed.variables == {"CUDA_VISIBLE_DEVICES": visible}
    assert placed.plan.devices == len(visible.split(","))


def test_more_gpus_than_exist():
    with pytest.raises(UsageError, match="needs 9 GPU"):
        place(*spec_and_plan(devices=9), True, EIGHT, {})


def test_every_rank_runs_on_exactly_one_host():
    spec = TrainSpec(hosts_count=3, rendezvous="a:1", strategy="parameter_server", servers=4)
    ranks = [Plan(hosts_count=3, host_rank=host, devices=2).local_ranks(spec) for host in range(3)]
    assert ranks == [[0, 1, 6, 9], [2, 3, 7], [4, 5, 8]]


@pytest.mark.parametrize("seed", range(10))
def test_variables_are_balanced_by_size(seed):
    rng = random.Random(seed)
    sizes = {f"v{index}": rng.randrange(1, 1000) for index in range(30)}
    groups = balance(sizes, rng.randrange(1, 6))
    loads = [sum(sizes[name] for name in group) for group in groups]
    assert sorted(name for group in groups for name in group) == sorted(sizes)
    assert max(loads) - min(loads) <= max(sizes.values())


def test_an_all_reduce_spec():
    assert parse_ranges("pscpu#2:2K:xring") == [("pscpu", 2, 2048), ("xring", 1, math.inf)]


@pytest.mark.parametrize(
    "text", ["", "pscpu:2k", "xring#0", "a:1:b", "xring:2:xring:1:xring", "xring:0:xring"]
)
def test_a_wrong_all_reduce_spec(text):
    with pytest.raises(UsageError, match="--all-reduce-spec"):
        TrainSpec(all_reduce_spec=text)
