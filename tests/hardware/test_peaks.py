"""Which runs of `matmul` and `bandwidth` leave a peak, on a machine and a clock of our making."""

import ctypes
import dataclasses
import itertools
import json
import time
from types import SimpleNamespace

import pytest

from trainmark.accelerators.cuda import Gpu
from trainmark.benchmarks.hardware import bandwidth, bench, disturbances, gemm, matmul
from trainmark.benchmarks.hardware.figures import Task
from trainmark.benchmarks.peaks import Peaks
from trainmark.core.events import Note, of_type
from trainmark.core.reporter import Reporter
from trainmark.machine import limits
from trainmark.monitors import system
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan
from trainmark.timing.communicator import SINGLE_PROCESS

CARD = Gpu("H100", "GPU-a", 80, 9)


class Machine:
    """Two cores, of which each rank keeps one busy. A product is 1 GFLOP, and takes 0.1 s."""

    def __init__(self, monkeypatch, stat):
        self.now = self.others = self.steal = 0.0
        self.lengths, self._stat, self._ticks = itertools.repeat(0.1), stat, [100.0, 0.0]
        self.pass_time(0)
        for name in ("perf_counter", "monotonic", "process_time"):
            monkeypatch.setattr(time, name, lambda: self.now)
        monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
        monkeypatch.setattr(system, "STAT", stat)
        monkeypatch.setattr(limits, "cpu_quota", lambda: None)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        runtime = SimpleNamespace(
            gpu=None, threads=lambda: 1, choose_precision=str, precisions=lambda: ["fp32"]
        )
        monkeypatch.setattr(matmul, "start_runtime", lambda *_: runtime)
        monkeypatch.setattr(matmul, "SIDES", {"cpu": (8,)})
        monkeypatch.setattr(gemm, "product", lambda *_, **__: self.task())

    def pass_time(self, seconds):
        self.now += seconds
        self._ticks[0] += 100 * seconds * (1 + self.others)
        self._ticks[1] += 100 * seconds * self.steal
        self._stat.write_text("cpu0 {:.0f} 0 0 0 0 0 0 {:.0f} 0 0\n".format(*self._ticks))

    def task(self):
        return Task(lambda: self.pass_time(next(self.lengths)), lambda: None, lambda: None, 1.0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path / "stat")


def notes_of(benchmark, **options):
    events = []
    spec = make_spec(benchmark, {"device": "cpu", "threads": 1, "no_monitors": True} | options)
    plan = dataclasses.replace(Plan.for_spec(spec), size=options.get("size"))
    {"matmul": matmul, "bandwidth": bandwidth}[benchmark].run(spec, plan, Reporter(events.append))
    return " ".join(note.text for note in of_type(Note, events))


def peak(what="matmul-fp32", report=None):
    return Peaks(make_spec("train", {}), SINGLE_PROCESS, gpu=None, devices=1, threads=1).of_job(
        what, report
    )


def test_a_quiet_steady_run_leaves_a_peak_with_its_date(machine):
    assert notes_of("matmul") == ""
    events = []
    assert peak(report=Reporter(events.append)) == pytest.approx(10)
    used = events[0].peak
    assert (used.value, used.unit) == (pytest.approx(10), "GFLOP/s")
    assert time.strptime(used.measured, "%Y-%m-%dT%H:%M:%SZ")


@pytest.mark.parametrize(("seconds", "kept"), [(0.05, 20), (0.098, 10), (0.2, 10)])
def test_the_peak_is_that_of_the_faster_library(machine, monkeypatch, seconds, kept):
    def product(side, onednn=False, **_):
        return machine.task()._replace(step=lambda: machine.pass_time(seconds if onednn else 0.1))

    monkeypatch.setattr(gemm, "product", product)
    assert ("uses oneDNN" in notes_of("matmul")) == (kept == 20)
    assert peak() == pytest.approx(kept)


@pytest.mark.parametrize(
    ("state", "options", "cause"),
    [
        ({"others": 0.8}, {}, "Other processes used 0.8"),
        ({"steal": 0.2}, {}, "CPU steal time averaged 0.20"),
        ({"lengths": iter([0.1] * 19 + [0.2] * 99)}, {}, "Not steady: the speed fell"),
        ({}, {"steps": 2}, "Too few steps"),
        ({}, {"warmup": 0}, "There was no warm-up"),
    ],
)
def test_a_doubted_run_leaves_none_and_says_why(machine, state, options, cause):
    vars(machine).update(state)
    assert f"No peak was kept. {cause}" in notes_of("matmul", **options)
    assert peak() is None


@pytest.mark.parametrize(("disturbed", "kept"), [(None, 10), ("triad", None), ("copy", None)])
def test_bandwidth_needs_both_its_headline_and_its_copy(machine, monkeypatch, disturbed, kept):
    def stream(count, copies, figures, bench):
        for name in ("triad", "copy"):
            machine.others = float(name == disturbed)
            figure = figures.add(name, machine.task())
        return figure

    monkeypatch.setattr(bandwidth, "_stream", stream)
    monkeypatch.setattr(bench.Bench, "past_caches", lambda _: 8)
    assert ("No peak was kept" in notes_of("bandwidth", size=64)) == (not kept)
    assert peak("copy") == pytest.approx(kept)


def test_a_peak_of_the_release_is_neither_used_nor_defended(machine, peak_cache):
    notes_of("matmul")
    (file,) = peak_cache.iterdir()
    file.write_text(json.dumps({"rate": 99.0, "hardware": {}}))
    assert peak() is None
    notes_of("matmul")
    assert peak() == pytest.approx(10)


def test_a_peak_that_cannot_be_written_fails_nothing(machine, peak_cache):
    peak_cache.parent.mkdir()
    peak_cache.write_text("not a folder")
    assert "could not be stored" in notes_of("matmul")


def test_the_default_size_gives_enough_blocks(machine):
    def task_for(side):
        return machine.task()._replace(
            step=lambda: machine.pass_time({1: 0.1, 2: 0.7}[side] - 1e-3)
        )

    assert matmul._fastest_side((1, 2), task_for, SINGLE_PROCESS) == 1


@pytest.mark.parametrize(("others", "kinds"), [(1.0, []), (1.6, ["neighbour"] * 2)])
def test_ranks_are_not_each_others_neighbours(machine, on_ranks, others, kinds):
    def work(communicator):
        monitor = disturbances.Disturbances(None, communicator, [0, 1])
        monitor.sample()
        communicator.exchange(None)
        machine.pass_time(5)
        communicator.exchange(None)
        monitor.sample()
        return [doubt.kind for doubt in monitor.during(1)]

    machine.others = others
    assert on_ranks(2, work) == [kinds] * 2


@pytest.mark.parametrize(
    ("processes", "bits", "kinds"),
    [(1, 0x04, []), (2, 0, ["gpu_shared"]), (1, 0x20, ["gpu_thermal"]), (None, None, [])],
)
def test_a_gpu_may_be_at_its_power_cap_but_not_hot_or_shared(
    machine, monkeypatch, processes, bits, kinds
):
    def giving(value, status=0):
        def query(_, answer, *__):
            answer._obj.value = 77 if value is None else value
            return 3 if value is None else status  # not supported

        return query

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetHandleByUUID=giving(1),
        nvmlDeviceGetComputeRunningProcesses_v3=giving(processes, status=7),
        nvmlDeviceGetCurrentClocksThrottleReasons=giving(bits),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: nvml)
    machine.others = 0.4  # which leaves the GPU its core
    monitor = disturbances.Disturbances(CARD, SINGLE_PROCESS, [0])
    for _ in range(4):
        machine.pass_time(1)
        monitor.sample()
    assert [doubt.kind for doubt in monitor.during(3)] == kinds
