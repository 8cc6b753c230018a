import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from trainmark.accelerators import nvml
from trainmark.agent import placement
from trainmark.machine import limits
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec


@pytest.mark.parametrize(
    ("membership", "files", "quota", "memory"),
    [
        (
            "0::/a/b",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "memory.max": "999"},
            1.5,
            999,
        ),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, None, None),
        (
            "3:cpu,cpuacct:/docker/x\n4:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "9223372036854771712",
            },
            0.5,
            None,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, None),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files, quota, memory):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    assert (limits.cpu_quota(), limits.memory_limit()) == (quota, memory)
    assert limits.usable_cores() == (1 if quota else len(limits.allowed_cpus()))


def test_gpu_facts_from_a_stand_in_for_nvml(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: f"card{index}",
        "nvmlSystemGetCudaDriverVersion": lambda: 12080,
        "nvmlSystemGetDriverVersion": lambda: "570.1",
        "nvmlDeviceGetName": lambda card: "H100",
        "nvmlDeviceGetUUID": lambda card: f"GPU-{card}",
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(total=80),
        "nvmlDeviceGetEnforcedPowerLimit": unsupported,
        "nvmlDeviceGetClockInfo": lambda card, clock: 1000 + clock,
        "nvmlDeviceGetMaxClockInfo": lambda card, clock: 2000 + clock,
        "nvmlDeviceGetP2PStatus": lambda a, b, capability: pynvml.NVML_P2P_STATUS_OK,
        "nvmlDeviceGetTopologyCommonAncestor": lambda a, b: pynvml.NVML_TOPOLOGY_HOSTBRIDGE,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    facts = nvml.gpu_facts()
    assert facts["gpu_driver_cuda"] == "12.8"
    assert facts["gpus"][1]["uuid"] == "GPU-card1"
    assert facts["gpus"][1]["power_limit_watts"] is None
    assert facts["gpu_topology"][0] == [
        None,
        {"path": "host bridge", "peer_to_peer": True, "nvlink": True},
    ]
    assert nvml.offers_gpu(facts, {})
    assert not nvml.offers_gpu(facts, {"CUDA_VISIBLE_DEVICES": ""})


def added_variables(spec, inherited, on_gpu):
    return placement.added_variables(spec, Plan.for_spec(spec), inherited, on_gpu)


def test_the_tuned_preset_never_overrides_a_variable():
    inherited = {"MKL_NUM_THREADS": "7", "GLIBC_TUNABLES": "mine"}
    added = added_variables(TrainSpec(), inherited, on_gpu=False)
    assert not added.keys() & {"OMP_NUM_THREADS", *inherited}
    assert added_variables(TrainSpec(threads=3), inherited, on_gpu=False)["MKL_NUM_THREADS"] == "3"


def test_the_stock_preset_sets_nothing():
    assert added_variables(TrainSpec(preset="stock"), {}, on_gpu=False) == {}


def test_the_allocator_is_tuned_for_models_on_a_cpu_alone():
    assert "MALLOC_MMAP_MAX_" not in added_variables(TrainSpec(), {}, on_gpu=True)
    assert added_variables(TrainSpec(device="cpu"), {}, on_gpu=False)["CUDA_VISIBLE_DEVICES"] == ""


def test_idle_threads_yield_only_to_a_loader_and_not_against_the_user_s_policy():
    loading = TrainSpec(data="photos")
    assert "GOMP_SPINCOUNT" in added_variables(loading, {}, on_gpu=False)
    assert "GOMP_SPINCOUNT" not in added_variables(TrainSpec(), {}, on_gpu=False)
    assert "GOMP_SPINCOUNT" not in added_variables(loading, {"OMP_WAIT_POLICY": "active"}, False)


def test_help_loads_nothing_heavy():
    code = "import sys, trainmark.cli.main, trainmark.cli.run\n"
    code += "print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
