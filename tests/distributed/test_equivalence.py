"""The one rule: a synchronous job gives the weights of one process with its global batch."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import run_ok

from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.job import prepare
from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.events import ignore_event
from trainmark.core.reporter import Reporter
from trainmark.models import Graph, images
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

GRAPH = Graph.ending_in(
    images(8).conv(4, 3).relu().max_pool(2).flatten().dense(7).relu().dense(1).dense(5)
)
GLOBAL_BATCH, STEPS, RATE = 60, 4, 0.05
TOLERANCE = 1e-5
SLOW = pytest.mark.slow

MODES = {
    "allreduce": {},
    "sharded": {"strategy": "sharded"},
    "servers": {"strategy": "parameter_server", "servers": 2},
    "local_cpu": {"strategy": "parameter_server"},
    "local_spread": {"strategy": "parameter_server", "parameter_device": "devices"},
    "replicated_server": {"strategy": "replicated_server"},
}
UPDATES = {
    "sgd": {"optimizer": "sgd", "clip_value": 0.05},
    "momentum": {"nesterov": True, "clip_norm": 0.1, "accumulate": 2},
    "rmsprop": {"optimizer": "rmsprop", "epsilon": 0.1},
    "adam": {"optimizer": "adam", "epsilon": 0.01},
    "adamw": {"optimizer": "adamw", "epsilon": 0.01, "epsilon_placement": "tensorflow"},
    "lars": {"optimizer": "lars", "lars_trust": 0.5},
    "fp16": {"precision": "fp16", "loss_scale_period": 2},
}
REDUCTIONS = [
    {"all_reduce_spec": "pscpu:10:xring"},
    {
        "all_reduce_spec": "xring#2:100:pscpu#3:200:collective#2",
        "merge_small": 64,
        "merge_group": 2,
    },
    {"hierarchical_copy": True, "repack": 3},
    {"transfer": "fp16"},
    {"transfer": "bf16", "all_reduce_spec": "xring"},
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    known = {}

    def trained(devices=1, **options):
        if (key := repr((devices, options))) not in known:
            folder = tmp_path_factory.mktemp("saved")
            common = {"steps": STEPS, "warmup": 0, "learning_rate": RATE, "checkpoint_dir": folder}
            result = run_ok(
                model=GRAPH, devices=devices, batch_size=GLOBAL_BATCH // devices, **common | options
            )
            known[key] = load_file(next(folder.glob("*.safetensors"))), result
        return known[key]

    return trained


def assert_same(found, wanted, tolerance=TOLERANCE):
    (state, result), (wanted_state, single) = found, wanted
    for key in (key for key in wanted_state if not key.startswith("random/")):
        np.testing.assert_allclose(state[key], wanted_state[key], atol=tolerance, err_msg=key)
    assert result.value("loss") == pytest.approx(single.value("loss"), abs=tolerance)
    assert result.value("samples") == single.value("samples")


@pytest.mark.parametrize(
    ("mode", "update"),
    [
        pytest.param(mode, update, marks=() if update == "momentum" else SLOW)
        for update, mode in itertools.product(UPDATES, MODES)
    ],
)
def test_each_mode_with_each_optimizer_on_three_ranks(trained, mode, update):
    options = UPDATES[update] | {"weight_decay": 0.1}
    tolerance = 2e-3 if update == "fp16" else TOLERANCE
    assert_same(trained(3, **MODES[mode], **options), trained(**options), tolerance)


@pytest.mark.parametrize("devices", [3, *(pytest.param(count, marks=SLOW) for count in (4, 5))])
@pytest.mark.parametrize("options", REDUCTIONS, ids=str)
def test_each_reduction_option(trained, options, devices):
    tolerance = {"fp16": 1e-3, "bf16": 1e-2}.get(options.get("transfer"), TOLERANCE)
    assert_same(trained(devices, **options), trained(), tolerance)


@SLOW
@pytest.mark.parametrize(
    ("framework", "mode"),
    [
        ("jax", "allreduce"),
        ("tensorflow", "allreduce"),
        ("tensorflow", "local_cpu"),
        ("tensorflow", "local_spread"),
        ("mxnet", "allreduce"),
    ],
)
def test_the_other_frameworks_own_engines(trained, framework, mode):
    options = UPDATES["momentum"] | {"weight_decay": 0.1}
    assert_same(trained(3, framework=framework, **MODES[mode], **options), trained(**options))


@pytest.mark.parametrize(
    "framework", ["torch", *(pytest.param(n, marks=SLOW) for n in ("jax", "tensorflow", "mxnet"))]
)
def test_independent_ranks_do_not_communicate(trained, framework):
    first_of_three, _ = trained(3, strategy="independent", framework=framework)
    job = single_process_job()
    for batch in itertools.islice(synthetic_batches_on_device(job), STEPS):
        job.trainer.train(batch.inputs[:20], batch.labels[:20], RATE)
    for name in GRAPH.trainable:
        np.testing.assert_allclose(first_of_three[name], job.trainer.export(name), atol=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"late_gradients": True},
        {"strategy": "parameter_server", "staged": True, "servers": 2},
        pytest.param({"strategy": "parameter_server", "staged": True}, marks=SLOW),
    ],
    ids=str,
)
def test_staged_and_late_follow_their_formulas(trained, options):
    job = single_process_job()
    batches = list(itertools.islice(synthetic_batches_on_device(job), STEPS))
    history = [{name: w.detach() for name, w in job.trainer.module.named_parameters()}]

    def gradient(weights, batch):
        def loss(weights):
            logits = torch.func.functional_call(job.trainer.module, weights, batch.inputs)
            return torch.nn.functional.cross_entropy(logits, batch.labels)

        return torch.func.grad(loss)(weights)

    for step in range(STEPS):
        before = history[max(step - 1, 0)]
        late = "late_gradients" in options
        slopes = gradient(before, batches[step - 1 if late else step])
        rate = 0 if late and step == 0 else RATE
        history.append({name: w - rate * slopes[name] for name, w in history[-1].items()})
    state, _ = trained(3, optimizer="sgd", **options)
    for name, wanted in history[-1].items():
        np.testing.assert_allclose(state[name], wanted, atol=TOLERANCE, err_msg=name)


def test_asynchronous_servers_apply_each_gradient(trained):
    options = {"strategy": "parameter_server", "asynchronous": True, "clip_norm": 0.1}
    assert_same(trained(1, **options), trained(clip_norm=0.1))
    assert trained(3, **options, servers=2)[0]["counter/updates"] == 3 * STEPS


def single_process_job():
    spec, report = TrainSpec(graph=GRAPH.data, batch_size=GLOBAL_BATCH), Reporter(ignore_event)
    plan = Plan.for_spec(spec)
    return prepare(spec, plan, Resolution(spec, plan, report), report)
