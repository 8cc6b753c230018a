"""The GPU monitor, against a stand-in for NVML."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from trainmark import GPUMonitor
from trainmark.benchmark_util.monitors import Recording
from trainmark.core.events import Facts, RunCreated
from trainmark.core.result import GpuInfo, Machine, Options
from trainmark.monitors import gpu_search
from trainmark.monitors.base import Target
from trainmark.monitors.gpu import Gpu
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Track
from trainmark.results.finalize import finalize
from trainmark.results.monitors import channels_of

CARDS = ["GPU-aa", "GPU-bb"]
CREATED = RunCreated(id="", started="", benchmark="watch", requested=Options())


def refuse(code):
    raise pynvml.NVMLError(code)


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    def whole_card(answer):
        return lambda card, *_: (
            refuse(pynvml.NVML_ERROR_NOT_SUPPORTED) if card.startswith("MIG") else answer()
        )

    millijoules, ecc, xids = iter(range(0, 10**9, 5000)), iter(range(10**6)), [79]
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": CARDS.__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: (
            uuid if uuid in (*CARDS, "MIG-cc") else refuse(pynvml.NVML_ERROR_NOT_FOUND)
        ),
        "DeviceGetUUID": lambda card: card,
        "DeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=os.getppid() if card == "GPU-bb" else -1)
        ],
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(used=2**30),
        "DeviceGetUtilizationRates": whole_card(lambda: SimpleNamespace(gpu=90)),
        "DeviceGetPowerUsage": whole_card(lambda: 250_100),
        "DeviceGetTotalEnergyConsumption": whole_card(lambda: next(millijoules)),
        "DeviceGetClockInfo": whole_card(lambda: 1500),
        "DeviceGetTemperature": whole_card(lambda: 70),
        "DeviceGetCurrPcieLinkWidth": whole_card(lambda: 8),
        "DeviceGetMaxPcieLinkWidth": whole_card(lambda: 16),
        "DeviceGetTotalEccErrors": whole_card(lambda: next(ecc)),
        "DeviceGetCurrentClocksThrottleReasons": whole_card(
            lambda: pynvml.nvmlClocksThrottleReasonSwPowerCap
        ),
        "EventSetCreate": object,
        "EventSetFree": lambda events: None,
        "DeviceRegisterEvents": whole_card(lambda: None),
        "EventSetWait": lambda events, timeout: (
            SimpleNamespace(eventData=xids.pop()) if xids else refuse(pynvml.NVML_ERROR_TIMEOUT)
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)


def record(gpus=None, partners=0, **environment):
    target, track = Target(Tree(os.getppid()), environment, gpus, partners), Track(Gpu(), 0.1)
    target.tree.refresh()
    track.start(target)
    for _ in range(3):
        track.sample()
    track.stop()
    return track, finalize([CREATED, track.to_event()]).monitors


def test_a_field_without_permission_is_asked_for_once_and_spares_the_others(monkeypatch):
    asked = []

    def forbidden(card):
        asked.append(card)
        refuse(pynvml.NVML_ERROR_NO_PERMISSION)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", forbidden)
    channels = record(["GPU-bb"])[1]["gpu"].channels
    assert (asked, channels["GPU-bb/utilization"].peak) == (["GPU-bb"], 0.9)
    assert "Permission" in channels["GPU-bb/memory"].missing_because


def test_only_the_named_gpu_is_read():
    track, summaries = record(["GPU-bb"])
    channels = summaries["gpu"].channels
    assert all(name.startswith("GPU-bb/") for name in channels)
    assert (channels["GPU-bb/utilization"].peak, channels["GPU-bb/power"].p95) == (0.9, 250.1)
    assert channels["GPU-bb/energy"].total == pytest.approx(10)
    for expected in ("Xid errors: 79", "x8, of a possible x16"):
        assert expected in " ".join(track.notes)


def doubts(gpus):
    track, _ = record(gpus)
    return {doubt.kind for doubt in finalize([CREATED, track.to_event()]).diagnosis.doubts}


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        (pynvml.nvmlClocksThrottleReasonGpuIdle, set()),
        (pynvml.nvmlClocksThrottleReasonSwPowerCap, {"gpu_power"}),
        (pynvml.nvmlClocksThrottleReasonSwThermalSlowdown, {"gpu_thermal"}),
        (pynvml.nvmlClocksThrottleReasonHwSlowdown, {"gpu_hardware"}),
    ],
)
def test_a_throttled_gpu_is_a_doubt(monkeypatch, reasons, expected):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: reasons)
    assert doubts(["GPU-bb"]) == {"gpu_ecc", *expected}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", lambda *_: 7)  # all from before
    assert doubts(["GPU-bb"]) == expected


@pytest.mark.parametrize(
    ("on_host", "named", "pids", "expected"),
    [
        (True, ["GPU-bb"], ["ours"], False),
        (True, ["GPU-bb"], ["ours", -1], True),
        (True, None, ["ours", -1], True),
        (False, ["GPU-bb"], [-1], False),
        (False, ["GPU-bb"], [-1, -2], True),
        (False, None, [-1, -2], False),
    ],
)
def test_a_foreign_process_on_the_gpu_is_a_doubt(monkeypatch, on_host, named, pids, expected):
    users = [SimpleNamespace(pid=os.getppid() if pid == "ours" else pid) for pid in pids]
    monkeypatch.setattr(gpu_search, "sees_host_pids", lambda: on_host)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: users)
    assert ("gpu_shared" in doubts(named)) == expected


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("strangers", [0, 1])
def test_a_partner_in_turns_is_no_stranger_but_hides_the_memory(monkeypatch, on_host, strangers):
    users = [SimpleNamespace(pid=pid) for pid in (os.getppid(), -1, -2)[: 2 + strangers]]
    monkeypatch.setattr(gpu_search, "sees_host_pids", lambda: on_host)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: users)
    channels = record(["GPU-bb"], partners=1)[1]["gpu"].channels
    assert (channels["GPU-bb/shared"].peak, channels["GPU-bb/memory"].peak) == (strangers, None)


@pytest.mark.parametrize(
    ("named", "environment"), [("GPU-cc", {}), ("GPU-aa", {"CUDA_VISIBLE_DEVICES": "MIG-cc"})]
)
def test_under_mig_unknown_is_null_with_its_reason(named, environment):
    _, summaries = record([named], **environment)
    (utilization,) = channels_of(summaries, "gpu", "utilization").values()
    (memory,) = channels_of(summaries, "gpu", "memory").values()
    assert (utilization.mean, utilization.missing_because) == (None, "NVML: Not Supported")
    assert memory.peak == 2**30


@pytest.mark.parametrize(
    ("on_host", "environment", "expected"),
    [
        (True, {}, ["GPU-bb"]),
        (False, {}, CARDS),
        (False, {"CUDA_VISIBLE_DEVICES": "GPU-b"}, ["GPU-bb"]),
        (False, {"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, CARDS[::-1]),
        (False, {"CUDA_VISIBLE_DEVICES": "1"}, []),
        (False, {"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_a_watched_programs_gpus_are_found(monkeypatch, on_host, environment, expected):
    monkeypatch.setattr(gpu_search, "sees_host_pids", lambda: on_host)
    track, summaries = record(**environment)
    assert list(channels_of(summaries, "gpu", "memory")) == expected
    assert bool(summaries["gpu"].missing_because) == (not expected)
    assert any("could see" in note for note in track.notes) == bool(expected and not on_host)


def test_benchmark_utils_gpu_keys():
    track, _ = record(["GPU-aa"])
    gpu = GpuInfo(uuid="GPU-aa", memory=2**33).merged({"power_limit_watts": 300})
    events = [CREATED, Facts(machine=Machine(gpus=[gpu])), track.to_event()]
    stats = GPUMonitor().read(Recording(finalize(events), events, 600))
    assert stats["gpu_total_memory (in MiB)"] == {"GPU-aa": 8192}
    assert stats["gpu_max_power_drawn (in Watt)"] == {"GPU-aa": 250.1}
    assert stats["gpu_utilization_per_interval (in %)"] == {"GPU-aa": [pytest.approx(90)]}
    assert len(stats) == 18
