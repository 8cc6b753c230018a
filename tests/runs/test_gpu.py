"""Several of these share a GPU at once, so none may fill it or judge a speed."""

import os

import pytest
from support import events_of, module_with, run_ok

import trainmark
from trainmark.accelerators.nvml import gpu_facts
from trainmark.agent.placement import visible_gpus
from trainmark.core.result import Machine
from trainmark.results.monitors import channels_of

pytestmark = pytest.mark.gpu

LENET = {"model": "lenet", "batch_size": 16, "compile": False}


@pytest.fixture
def two_gpus():
    if len(visible_gpus(Machine.of(gpu_facts()), os.environ)) < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def no_peaks(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", f"{os.environ['TRAINMARK_CACHE']}/numba")
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))


def on_gpu(benchmark="train", **options):
    result = run_ok(benchmark, **options)
    assert result.spec["device"] == "gpu"
    assert result.machine["gpu"]["uuid"] in [card["uuid"] for card in result.machine["gpus"]]
    return result


def test_the_default_is_compiled_bf16_and_is_monitored(store):
    result = on_gpu(model="resnet20")
    assert result.spec["precision"] == "bf16"
    assert result.settings["cuda_graphs"]
    assert result.value("seconds") >= 10
    last = [each for each in events_of(store) if each["event"] == "block"][-1]
    assert 0.5 < sum(last["step_ns"]) / 1e9 / last["seconds"] < 1.01, "events time the same steps"
    assert result.value("gpu_peak_memory") > 2**20
    for channel in ("utilization", "power", "sm_clock", "temperature"):
        assert list(channels_of(result.monitors, "gpu", channel)) == [result.machine["gpu"]["uuid"]]


def test_fp32_on_the_gpu_matches_the_cpu():
    options = {"model": "resnet20", "precision": "fp32", "batch_size": 16, "steps": 1, "warmup": 0}
    cpu, gpu = run_ok(**options, device="cpu"), on_gpu(**options, compile=False)
    assert cpu.machine["gpu"] is None
    assert gpu.value("loss") == pytest.approx(cpu.value("loss"), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16", "optimizer": "adam", "learning_rate": 0.001},
        {"precision": "fp16", "fp16_variables": True, "compile": False},
        {"precision": "tf32", "accumulate": 2},
    ],
)
def test_it_learns_from_real_data(mnist, tmp_path, options):
    common = {"model": "lenet", "data": mnist, "batch_size": 16, "checkpoint_dir": tmp_path}
    trained = on_gpu(**common, target_accuracy=0.97, train_accuracy=True, **options)
    assert trained.value("time_to_accuracy")
    assert run_ok(**common, eval=True, device="cpu").value("top_1_accuracy") > 0.95


def test_photographs_are_uploaded_and_a_replayed_graph_is_explained(image_folder):
    options = {"model": "trivial", "data": image_folder, "image_size": 32, "batch_size": 8}
    found = on_gpu(**options, steps=20, explain=True).diagnosis
    assert min(found["time"]["copy"], found["time"]["compute"]) > 0
    assert sum(found["time"].values()) == pytest.approx(1)
    assert [bool(each["ratio"]) for each in found["controls"]] == [True, False, True]
    assert found["operators"]
    assert not any(each["name"].startswith("aten::") for each in found["operators"])


def test_running_out_of_gpu_memory_has_its_own_status(model_file):
    model = model_file(module_with("x.new_empty(2**40)"))
    result = trainmark.run(model=model, device="gpu", compile=False, steps=1, quiet=True)
    assert result.status == "out_of_memory"


def test_the_kernels_have_a_share_of_the_measured_copy(no_peaks):
    value = on_gpu("bandwidth", devices=1, iterations=10).value
    assert value("throughput") == pytest.approx(value("host_to_device"))
    assert value("device_to_host_pageable")
    copy = value("device_to_device")
    runs = {"stencil2d": {"size": 1100, "iterations": 1}, "hpcg": {"size": 32, "runtime": 0}}
    for benchmark, options in runs.items():
        value = on_gpu(benchmark, **options).value
        assert value("bandwidth_share") == pytest.approx(value("bandwidth") / copy)


def test_each_precision_has_a_peak_and_a_module_has_a_share_of_it(no_peaks):
    value = on_gpu("matmul", size="8k", min_time=3, max_time=4).value
    assert all(value(f"throughput_{each}") for each in ("fp32", "tf32", "bf16", "fp16"))
    options = {"model": "torchvision:vit_b_32", "batch_size": 2, "compile": False, "steps": 2}
    result = on_gpu(**options, forward_only=True)
    assert result.value("flops_per_sample") == pytest.approx(2 * 4.41e9, rel=0.01)
    achieved = result.value("flops_per_sample") * result.value("throughput") / 1e9
    assert result.value("mfu") == pytest.approx(achieved / value("throughput_bf16"))


def test_the_hardware_benchmarks_link_two_gpus(two_gpus):
    value = on_gpu("bandwidth", devices=2, size="8M", iterations=2).value
    assert all(value(f"between_devices{each}") for each in ("", "_rank_0", "_rank_1"))
    assert len(on_gpu("stencil2d", devices=2, size=600, sweeps=9, iterations=1).ranks) == 2
    assert on_gpu("hpcg", devices=2, size=32, runtime=0).value("scaled_residual") < 1e-6


def test_two_gpus_reduce_and_train_as_one_does(two_gpus):
    assert on_gpu("allreduce", devices=2, size="1M", steps=2).value("bus_bandwidth")
    options = LENET | {"precision": "fp32", "steps": 2, "warmup": 0, "learning_rate": 0.01}
    one, two = on_gpu(**options | {"batch_size": 32}), on_gpu(**options, devices=2)
    assert two.value("loss") == pytest.approx(one.value("loss"), rel=1e-4)
