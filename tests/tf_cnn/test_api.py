import collections
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainmark.spec.train import TrainSpec
from trainmark.tf_cnn import all_reduce_benchmark, benchmark_cnn, mlperf, optimizers
from trainmark.tf_cnn.flags import FLAGS
from trainmark.tf_cnn.models import model_config
from trainmark.tf_cnn.output import header_lines
from trainmark.tf_cnn.reference import flags_page
from trainmark.training.schedule import make_schedule

COMMAND = [sys.executable, "-m", "trainmark.tf_cnn"]

# Trainable parameters, as the original counts them under TensorFlow.
ORIGINAL_COUNTS = json.loads(Path(__file__).with_name("original_counts.json").read_text())


class Small(benchmark_cnn.CNNModel):
    def __init__(self, params=None):
        super().__init__("small", 224, 2, 0.01, params=params)

    def add_inference(self, cnn):
        assert cnn.top_layer.shape[1:] == (3, 224, 224)
        cnn.conv(1, 1, 1, 1, 1, use_batch_norm=True)
        cnn.mpool(1, 1, 1, 1, num_channels_in=1)
        cnn.reshape([-1, 224 * 224])
        cnn.affine(1, activation=None)
        self.filter_l2_loss_vars([])


class Branching(benchmark_cnn.CNNModel):
    def __init__(self, params=None):
        super().__init__("branching", 8, 4, 0.5, params=params)

    def add_inference(self, cnn):
        cnn.conv(4, 3, 3, 2, 2, mode="SAME_RESNET", activation="tanh")
        columns = [
            [("conv", 2, 1, 1), ("conv", 3, 1, 3)],
            [("share",), ("apool", 3, 3, 1, 1, "SAME")],
        ]
        cnn.inception_module("mixed", columns)
        assert cnn.top_size == 5
        cnn.spatial_mean()
        cnn.dropout(0.9)

    def get_learning_rate(self, global_step, batch_size):
        return 0.5 if global_step < 15 else 0.05


def bench(**flags):
    return benchmark_cnn.BenchmarkCNN(benchmark_cnn.make_params(**flags))


def command(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


def test_every_flag_is_there_and_documented():
    assert len(FLAGS) == 137
    assert (
        Path(__file__).parents[2] / "docs/reference/tf_cnn_flags.md"
    ).read_text() == flags_page()


@pytest.mark.parametrize("key", ORIGINAL_COUNTS)
def test_parameter_counts_equal_the_originals(key):
    data_name, model = key.split("/")
    made = bench(model=model, data_name=data_name)
    assert made.model.build(made.dataset.num_classes)[0].parameter_count == ORIGINAL_COUNTS[key]


def test_the_command_takes_absls_spellings_and_prints_the_originals_lines(tmp_path, store):
    (tmp_path / "flags").write_bytes(
        b"# a comment\r\n--model=resnet20\r\n\r\n--data_name=cifar10\r\n"
    )
    done = command(
        f"--flagfile={tmp_path / 'flags'}",
        *[
            "-batch_size",
            "2",
            "--num_batches=10",
            "--noforward_only",
            "--distortions=True",
            "--nouse_tf_layers",
        ],
        *["--num_warmup_batches=1", "--flush_stdout=true", "--undefok=gone", "--gone=1"],
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("WARNING") == done.stderr.count("--use_tf_layers is ignored") == 1
    lines = done.stdout.splitlines()
    assert re.fullmatch(r"PyTorch:     2\.\d+", lines[0])
    assert lines[1:4] == [
        "Model:       resnet20",
        "Dataset:     cifar10 (synthetic)",
        "Mode:        training",
    ]
    assert "Devices:     ['/cpu:0']" in lines
    assert lines[-6] == "Step\tImg/sec\ttotal_loss"
    assert re.fullmatch(
        r"10\timages/sec: [\d.]+ \+/- [\d.]+ \(jitter = [\d.]+\)\t\d\.\d{3}", lines[-4]
    )
    result = json.loads(next(store.glob("*/result.json")).read_text())
    assert lines[-3:] == [
        "-" * 64,
        f"total images/sec: {result['metrics']['throughput']['value']:.2f}",
        "-" * 64,
    ]
    assert (result["spec"]["classes"], result["spec"]["seed"]) == (11, 1234)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--modle=x", "modle"),
        ("--distortions False", "positional"),
        ("--device=gpu", "finds no usable GPU"),
        ("--model=nasnet", "not supported"),
        ("--trt_mode=FP16", "no TensorRT"),
        ("--framework=tensorflow --staged_vars", "--framework=torch"),
        ("--framework=jax --num_gpus=2", "--framework=torch"),
    ],
)
def test_the_command_refuses(arguments, message):
    done = command(*arguments.split())
    assert (done.returncode, message in done.stderr, "total images" in done.stdout) == (
        2,
        True,
        False,
    )


def test_a_loss_that_is_not_finite_gives_no_total():
    done = command("--data_name=cifar10", "--weight_decay=1e30")
    assert (done.returncode, "invalid" in done.stderr, "total images" in done.stdout) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"nonsense": 1},
        {"optimizer": "adagrad"},
        {"gradient_repacking": -1},
        {"num_batches": 1, "num_epochs": 1},
        {"eval": True, "forward_only": True},
        {"stop_at_top_1_accuracy": 0.5},
        {"variable_update": "distributed_replicated"},
        {"job_name": "ps", "worker_hosts": "a:1", "ps_hosts": "b:1", "task_index": 1},
    ],
    ids=str,
)
def test_wrong_params_raise_value_error(flags):
    with pytest.raises(ValueError, match=r"--|Unknown"):
        bench(**flags)


README_COMMAND = {"variable_update": "replicated", "gradient_repacking": 8, "use_fp16": True}


@pytest.mark.parametrize(
    ("flags", "installed", "title"),
    [
        ({}, "tensorflow torch jax", "TensorFlow"),
        ({"num_gpus": 2, "variable_update": "replicated"}, "tensorflow torch", "TensorFlow"),
        ({"num_gpus": 8, **README_COMMAND}, "tensorflow torch", "PyTorch"),
        ({"num_gpus": 2, "xla": True}, "tensorflow torch", "PyTorch"),
        ({"staged_vars": True}, "tensorflow jax", "PyTorch"),
        ({}, "jax", "JAX"),
    ],
)
def test_the_default_framework_can_run_the_flags(monkeypatch, flags, installed, title):
    monkeypatch.delenv("TRAINMARK_FRAMEWORK")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name in installed.split())
    assert next(header_lines(bench(**flags))).startswith(f"{title}:")


def test_a_chosen_framework_is_never_replaced(monkeypatch):
    monkeypatch.setenv("TRAINMARK_FRAMEWORK", "tensorflow")
    with pytest.raises(ValueError, match="needs --framework=torch"):
        bench(num_gpus=8, **README_COMMAND)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            {"piecewise_learning_rate_schedule": "1;3;.1;5;.01"},
            {120108: 1, 120109: 0.1, 200181: 0.1, 200182: 0.01},
        ),
        ({"model": "resnet50", "batch_size": 256}, {0: 0, 150136: 0.128, 150137: 0.0128}),
        (
            {"init_learning_rate": 1, "num_epochs_per_decay": 2, "learning_rate_decay_factor": 0.5},
            {80071: 1, 80072: 0.5},
        ),
    ],
)
def test_the_originals_learning_rates(flags, wanted):
    made = bench(**flags)
    per_epoch = 1_281_167 / made.batch_size
    spec = TrainSpec(**optimizers.rate_options(made.params, made.model, per_epoch, 1))
    schedule = make_schedule(spec, spec.learning_rate, per_epoch, 1)
    assert {step: schedule(step) for step in wanted} == pytest.approx(wanted)


def test_resnet50_is_stored_as_v1(run_here, store):
    _, stats = run_here(
        "resnet50", forward_only=True, batch_size=1, num_batches=1, num_warmup_batches=1
    )
    assert (
        json.loads(next(store.glob("*/result.json")).read_text())["spec"]["model"] == "resnet50_v1"
    )
    assert (stats["num_workers"], stats["num_steps"], stats["last_average_loss"]) == (1, 1, 0)
    assert stats["images_per_sec"] == pytest.approx(1 / stats["average_wall_time"])


def test_a_registered_model_runs_with_its_own_rate(run_here, store, monkeypatch):
    monkeypatch.setattr(model_config, "_registered", {})
    model_config.register_model("branching", "imagenet", Branching)
    with pytest.raises(ValueError, match="already registered"):
        model_config.register_model("branching", "imagenet", Branching)
    run_here("branching", num_batches=10)
    spec = json.loads(next(store.glob("*/result.json")).read_text())["spec"]
    assert (spec["learning_rate"], spec["lr_boundaries"], spec["lr_values"]) == (0.5, [15], [0.05])


def test_it_learns_black_from_white(run_here, black_and_white, tmp_path):
    common = {"data_dir": str(black_and_white), "train_dir": str(tmp_path), "batch_size": 4}
    assert run_here("lenet", **common, eval=True)[0][-1] == f"Checkpoint not found in {tmp_path}"
    during = {"eval_during_training_at_specified_steps": ["60"], "stop_at_top_1_accuracy": 1.0}
    lines, stats = run_here("lenet", **common, **during)
    assert stats["top_1_accuracy"] == 1
    assert lines[-2:] == [
        "Stopping, as eval accuracy at least 1.0 was reached",
        "Done with training",
    ]
    assert (
        "Accuracy @ 1 = 1.0000 Accuracy @ 5 = 1.0000 [16 examples]"
        in run_here("lenet", **common, eval=True)[0]
    )


def test_mlperf_tags_are_true_to_the_run(run_here, black_and_white, caplog):
    flags = {"num_warmup_batches": 0, "num_batches": 2, "num_eval_batches": 3, "weight_decay": 0.5}
    flags |= {"optimizer": "momentum", "momentum": 0.5, "tf_random_seed": 9876, "ml_perf": True}
    flags |= {"eval_during_training_every_n_steps": 1, "stop_at_top_1_accuracy": 2.0}
    with mlperf.mlperf_logger(True, "resnet50_v1.5"), caplog.at_level(logging.DEBUG):
        lines, _ = run_here(Small(), data_dir=str(black_and_white), data_name="imagenet", **flags)
    assert not any("total images" in line for line in lines)
    pattern = r":::MLPv0\.5\.0 resnet [\d.]+ \(\S+:\d+\) (.*)"
    tags = [
        re.fullmatch(pattern, r.message)[1] for r in caplog.records if r.name == "mlperf_compliance"
    ]
    counts = collections.Counter(tags + [tag.split(":")[0] for tag in tags if ":" in tag])
    wanted = {
        1: "run_start|run_stop|run_final|train_loop|train_epoch|input_batch_size: 2"
        "|preproc_num_train_examples: 64|preproc_num_eval_examples: 16|input_random_flip"
        '|input_central_crop: [224, 224]|input_resize_aspect_preserving: {"min": 256}'
        "|model_l2_regularization: 0.5|opt_momentum: 0.5|input_distorted_crop_area_range"
        '|opt_name: "stochastic_gradient_descent_with_momentum"',
        2: "input_order|run_set_random_seed: 9876|input_mean_subtraction: [123.68, 116.78, 103.94]"
        "|input_resize: [224, 224]|model_hp_batch_norm|model_hp_relu|model_hp_initial_max_pool"
        "|input_size: 2|eval_start|eval_stop|eval_size: 6|eval_accuracy|eval_target: 2.0",
        3: "model_exclude_bn_from_l2: true",
        4: "model_hp_conv2d_fixed_padding|model_hp_dense",
    }
    wanted = {tag: count for count, joined in wanted.items() for tag in joined.split("|")}
    assert {tag: counts[tag] for tag in wanted} == wanted


@pytest.mark.parametrize(
    "flags",
    [
        {"num_gpus": 2},
        pytest.param(
            {"num_gpus": 8, "hierarchical_copy": True, "gradient_repacking": 8},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_all_reduce_benchmark(capsys, flags):
    made = bench(variable_update="replicated", num_batches=2, num_warmup_batches=1, **flags)
    all_reduce_benchmark.run_benchmark(made, num_iters=2)
    assert re.fullmatch(r"Average time per step: [0-9.]+", capsys.readouterr().out.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_horovod_runs_under_mpirun():
    launcher = [
        "mpirun",
        *["--allow-run-as-root"] * (os.geteuid() == 0),
        "--oversubscribe",
        "-n",
        "2",
    ]
    done = subprocess.run(
        [*launcher, *COMMAND, "--variable_update=horovod", "--data_name=cifar10"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Batch size:  64 global") == 2
    first, second = map(float, re.findall(r"total images/sec: (\S+)", done.stdout))
    assert first == pytest.approx(second, rel=0.2)
