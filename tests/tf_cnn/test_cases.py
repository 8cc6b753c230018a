"""Each case trains, resumes and evaluates, as in the original's own tests."""

import math
import re

import pytest

SLOW = pytest.mark.slow
BASE = {
    "model": "trivial",
    "batch_size": 2,
    "num_gpus": 2,
    "optimizer": "sgd",
    "init_learning_rate": 0.005,
    "weight_decay": 0,
    "num_warmup_batches": 5,
    "num_batches": 20,
    "display_every": 1,
    "distortions": True,
    "print_training_accuracy": True,
}
LOCAL = {
    "parameter_server": {},
    "replicated": {"variable_update": "replicated"},
    "independent": {"variable_update": "independent"},
    "staged_vars": {"staged_vars": True},
    "cpu_parameters": {"local_parameter_device": "cpu"},
    "cpu_nhwc": {"device": "cpu", "data_format": "NHWC"},
    "nhwc": {"data_format": "NHWC"},
    "forward_only": {"forward_only": True},
    "alexnet": {"model": "alexnet", "data_name": "cifar10", "init_learning_rate": 0.01},
    "no_accuracy": {"print_training_accuracy": False},
    "no_distortions": {"distortions": False},
    "momentum": {"optimizer": "momentum", "momentum": 0.8},
    "cifar10": {"data_name": "cifar10"},
}
# TensorFlow lacks the first, and runs the others' code in its remaining cases.
ON_TORCH_ALONE = ("staged_vars", "nhwc", "alexnet", "no_accuracy", "no_distortions", "cpu_nhwc")
REPLICATED = {"variable_update": "distributed_replicated"}
# Each task takes seconds to start, so options that do not interact share a case.
CLUSTERS = {
    "1+1": (1, 1, {}),
    "1+3_rmsprop": (1, 3, {"optimizer": "rmsprop"}),
    "3+2_one_device": (3, 2, {"num_gpus": 1, "print_training_accuracy": False}),
    "forward_only": (2, 1, {"forward_only": True}),
    "staged": (2, 1, {"staged_vars": True}),
    "staged_async": (2, 2, {"staged_vars": True, "cross_replica_sync": False}),
    "fp16_vars": (2, 1, {"use_fp16": True, "fp16_vars": True, "fp16_loss_scale": 1}),
    "replicated_fp16": (2, 1, REPLICATED | {"use_fp16": True, "optimizer": "momentum"}),
    "batch_group": (2, 1, {"batch_group_size": 4}),
    "all_reduce": (
        2,
        1,
        {"variable_update": "distributed_all_reduce", "all_reduce_spec": "pscpu:2k:xring"},
    ),
}


def check_training(lines, flags, count):
    steps = [line.split() for line in lines if "images/sec" in line and "+/-" in line]
    accuracy = flags["print_training_accuracy"] or flags.get("forward_only")
    assert [(int(step[0]), len(step)) for step in steps] == [
        (n + 1, 11 if accuracy else 9) for n in range(count)
    ]
    losses = [float(step[8]) for step in steps]
    # On stale weights, this rate overshoots for a few steps.
    assert max(losses) <= (1e5 if flags.get("staged_vars") else 100)
    assert losses[-1] == 0 if flags.get("forward_only") else 0 < losses[-1] < 2 * math.log(1001)
    assert all(0 <= float(figure) <= 1 for step in steps for figure in step[9:])
    (total,) = re.findall(r"^total images/sec: (\S+)$", "\n".join(lines), re.M)
    assert float(total) > 0


def train_resume_and_evaluate(train, run_here, flags, folder):
    flags = BASE | flags | {"train_dir": str(folder)}
    warmup, first = (8 if "batch_group_size" in flags else 5), flags["num_batches"]
    for batches, count in ((first, first), (first + 20, 20 - warmup)):
        for lines in train(**flags | {"num_batches": batches}):
            check_training(lines, flags, count)
        assert max(folder.glob("step-*")).name == f"step-{batches + warmup:09d}.safetensors"
    if not flags.get("forward_only"):
        kept = {
            name: flags[name]
            for name in flags.keys() & {"model", "data_name", "framework", "num_gpus"}
        }
        lines, stats = run_here(
            **kept, eval=True, train_dir=str(folder), num_batches=20, batch_size=2
        )
        (accuracy,) = (line.split() for line in lines if "Accuracy @ " in line)
        assert (len(accuracy), accuracy[10], stats) == (12, f"[{40 * flags['num_gpus']}", {})
        assert 0 <= float(accuracy[4]) <= float(accuracy[9]) <= 1


@pytest.mark.parametrize(
    ("framework", "case"),
    [
        pytest.param(
            framework,
            case,
            marks=() if (framework, case) == ("torch", "parameter_server") else SLOW,
        )
        for framework in ("torch", "tensorflow")
        for case in LOCAL
        if framework == "torch" or case not in ON_TORCH_ALONE
    ],
)
def test_local(run_here, tmp_path, framework, case):
    flags = LOCAL[case] | {"framework": framework}
    train_resume_and_evaluate(lambda **given: [run_here(**given)[0]], run_here, flags, tmp_path)


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == "1+1" else SLOW) for c in CLUSTERS]
)
def test_cluster(run_here, run_cluster, tmp_path, case):
    workers, servers, flags = CLUSTERS[case]
    train_resume_and_evaluate(
        lambda **given: run_cluster(workers, servers, **given), run_here, flags, tmp_path
    )
