import contextlib
import json

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file
from support import (
    TINY,
    TINY_FLAGS,
    cli,
    events_of,
    is_alive,
    module_with,
    run_ok,
    start,
    wait_until,
)

from trainmark.models import images
from trainmark.worker.cores import share_of_cores

SLOW = pytest.mark.slow
GRAPH = (
    images(28, 1)
    .conv(4, 3, 2, bias=False)
    .batch_norm(decay=0.3)
    .relu()
    .flatten()
    .dropout(0.2)
    .dense(10)
)


def servers(workers, count, **more):
    return {"strategy": "parameter_server", "devices": workers, "servers": count, **more}


@pytest.mark.parametrize(
    "options",
    [
        servers(2, 2),
        *(
            pytest.param(options, marks=SLOW)
            for options in [
                *(servers(*counts) for counts in [(1, 1), (1, 3), (3, 1), (3, 3)]),
                servers(2, 2, staged=True, precision="fp16", fp16_variables=True),
                servers(2, 2, asynchronous=True, staged=True, precision="fp16"),
                servers(2, 0, parameter_device="devices"),
                {"devices": 2, "precision": "fp16"},
                {"devices": 2, "late_gradients": True, "precision": "fp16", "loss_scale_period": 3},
                {"devices": 3, "strategy": "sharded"},
                {"devices": 2, "strategy": "replicated_server"},
                {"devices": 2, "strategy": "independent"},
                *({"devices": 2, "framework": name} for name in ("jax", "tensorflow", "mxnet")),
            ]
        ),
    ],
    ids=str,
)
def test_it_trains_resumes_and_evaluates(mnist, tmp_path, options):
    common = {"model": GRAPH, "data": mnist, "batch_size": 8}
    training = common | options | {"warmup": 0, "eval_every": 5, "learning_rate": 0.02}
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    run_ok(**training, steps=12, checkpoint_dir=straight)
    run_ok(**training, steps=6, checkpoint_dir=resumed)
    trained = run_ok(**training, steps=6, checkpoint_dir=resumed)
    assert [(each["step"], each["examples"]) for each in trained.evaluations] == [
        (10, 103),
        (12, 103),
    ]
    assert trained.value("top_1_accuracy") > 0.15

    alone = run_ok(**common, eval=True, checkpoint_dir=resumed, precision=options.get("precision"))
    assert alone.value("top_1_accuracy") == pytest.approx(
        trained.value("top_1_accuracy"), abs=0.011
    )
    if not options.get("asynchronous"):
        wanted, found = (
            load_file(each / "step-000000012.safetensors") for each in (straight, resumed)
        )
        for key in wanted:
            np.testing.assert_allclose(found[key], wanted[key], atol=1e-6, err_msg=key)


@SLOW
def test_several_ranks_score_a_checkpoint_exactly_once(mnist, tmp_path):
    common = {"model": "lenet", "data": mnist, "checkpoint_dir": tmp_path}
    trained = run_ok(**common, steps=3, warmup=0, eval_every=9)
    scored = run_ok(**common, eval=True, devices=3, batch_size=17)
    assert scored.evaluations[0]["examples"] == 103
    assert scored.value("top_1_accuracy") == trained.value("top_1_accuracy")


def test_the_slowest_rank_is_named(model_file):
    model = model_file(module_with("time.sleep(0.1 * (torch.distributed.get_rank() == 1))"))
    done = cli("run", "--model", model, "--devices", 3, "--steps", 10, "--json")
    result = json.loads(done.stdout)
    value = {name: metric["value"] for name, metric in result["metrics"].items()}
    assert (value["slowest_rank"], value["samples"]) == (1, 3 * 8 * 10)
    assert value["throughput"] < 3 * 8 / 0.1
    assert 0.3 < value["exposed_communication"] < 0.7
    assert [rank["compute_time"] > 0.1 for rank in result["ranks"]] == [False, True, False]
    assert "rank 1 on" in cli("results", "show").stdout


@pytest.mark.skipif(not share_of_cores(0, 2), reason="needs two cores of its own")
def test_each_device_gives_a_result_for_each():
    results = json.loads(
        cli("run", *TINY_FLAGS, "--each-device", "--devices", 2, "--steps", 2, "--json").stdout
    )
    assert [(r["spec"]["device_index"], r["spec"]["devices"]) for r in results] == [(0, 1), (1, 1)]
    assert {result["status"] for result in results} == {"ok"}


def test_forward_only_on_several_ranks():
    assert run_ok(**TINY, devices=2, forward_only=True, steps=5).value("samples") == 40


def test_allreduce_reports_bandwidths_as_nccl_tests_does():
    done = cli("run", "allreduce", "--devices", 3, "--size", "1k:4k", "--steps", 5, "--json")
    results = json.loads(done.stdout)
    assert [result["spec"]["size"] for result in results] == [[1024], [4096]]
    value = {name: metric["value"] for name, metric in results[1]["metrics"].items()}
    assert value["algorithm_bandwidth"] == pytest.approx(4096e-9 / value["step_time_mean"])
    assert value["bus_bandwidth"] == pytest.approx(value["throughput"] * 4 / 3)


def test_allreduce_of_a_models_gradients():
    options = {"all_reduce_spec": "pscpu:2k:xring", "transfer": "bf16", "merge_small": 4096}
    result = run_ok("allreduce", model="resnet20", devices=3, steps=2, **options)
    assert result.value("bytes") == 4 * 269_722


def test_a_wrong_sum_is_invalid(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch.distributed as d\n"
        "real = d.all_reduce\n"
        "d.all_reduce = lambda tensor, **rest: real(tensor, d.ReduceOp.MAX, **rest)\n"
    )
    done = cli("run", "allreduce", "--size", "1k", "--env", f"PYTHONPATH={tmp_path}")
    assert (done.returncode, "wrong sums" in done.stdout) == (3, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 2 --device gpu", "needs 2 GPU(s), but 0 are visible"),
        ("--gpus 3,5", "needs 6 GPU(s)"),
        ("--devices 2 --all-reduce-spec nccl", "nccl needs GPUs"),
        ("--all-reduce-spec nccl/xring", "is not one of"),
        (
            "--strategy sharded --repack 2",
            "--repack needs PyTorch training with --strategy allreduce",
        ),
        ("--staged", "--staged needs PyTorch with --strategy parameter_server"),
        ("--framework jax --strategy sharded", "needs --framework torch"),
        ("--strategy parameter_server --servers 7", "6 variables for 7 servers"),
        ("--hosts-count 2", "needs --rendezvous"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, message):
    done = cli("run", *TINY_FLAGS, *flags.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_the_first_real_error_is_the_one_shown(model_file):
    failing = "self.steps == 3 and torch.distributed.get_rank() == 1 and {}['my fault']"
    done = cli("run", "--model", model_file(module_with(failing)), "--devices", 3, "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]) == (
        3,
        "Rank 1: KeyError: 'my fault'",
    )


def test_jobs_listen_on_loopback_and_end_with_a_dead_server(store):
    flags = [*TINY_FLAGS, "--devices", 2, "--strategy", "parameter_server", "--servers", 1]
    jobs = [start("run", *flags, "--steps", 10**9, "--json") for _ in range(2)]
    wait_until(
        lambda: (
            sum(
                any(e["event"] == "block" for e in events_of(store, f.name))
                for f in store.glob("*")
            )
            == 2
        )
    )
    for job in jobs:
        tree = psutil.Process(job.pid).children(recursive=True)
        sockets = [each for process in tree for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        with contextlib.suppress(psutil.NoSuchProcess):
            max(tree, key=lambda process: (process.create_time(), process.pid)).kill()
        wait_until(lambda tree=tree: not any(map(is_alive, tree)), seconds=10)
        assert json.loads(job.communicate()[0])["error"].startswith(
            "Server 0 was killed by signal 9"
        )
