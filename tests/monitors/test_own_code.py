"""`trainmark.monitor` and BenchmarkUtil."""

import asyncio
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import trainmark
from trainmark import BenchmarkMonitor, BenchmarkUtil, CPUMonitor, GPUMonitor, MemoryMonitor
from trainmark.core.reporter import Reporter
from trainmark.results.process import Process
from trainmark.store import Store
from trainmark.timing import step_timer


@pytest.fixture
def clock(monkeypatch):
    """The steps' clock, which only the test moves."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        step_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now, time=time.time)
    )
    return clock


def test_warm_up_and_other_phases_stay_out_of_the_rate(clock):
    with trainmark.monitor("loop", unit="images") as run:
        for index in range(200):
            clock.now += 5 if index == 0 else 0.3 if index < 10 else 0.05
            if index % 50 == 49:
                with run.phase("eval"):
                    clock.now += 9
                    run.step(1000)
            clock.now += 0.05
            run.step(8)
    rate = run.result.metrics["throughput"]
    assert (rate.value, rate.unit, rate.interval) == (pytest.approx(80), "images/s", "within_run")
    assert run.result.phases["eval"] == pytest.approx(36)
    assert any("4 step(s)" in note for note in run.result.notes)


def test_a_loop_that_slows_down_has_its_whole_rate_and_a_doubt(clock):
    with trainmark.monitor("slowing", quiet=True, no_monitors=True) as run:
        for seconds in [1.0] + [0.0625] * 40 + [0.125] * 160:
            clock.now += seconds
            run.step(9)
    assert run.result.value("throughput") == pytest.approx(80)
    assert [doubt["kind"] for doubt in run.result.diagnosis["doubts"]] == ["unsteady"]


def test_once_training_is_marked_nothing_else_is_timed(clock):
    with trainmark.monitor("epochs", quiet=True) as run:
        for _ in range(3):
            with run.phase("train"):
                for _ in range(20):
                    clock.now += 0.02
                    run.step(2)
            clock.now += 7
    assert run.result.value("throughput") == pytest.approx(100)


def test_work_left_on_a_devices_queue_is_timed(clock):
    queued, events = [], []

    def wait():
        while queued:
            clock.now += queued.pop()

    steps = step_timer.StepTimer(Reporter(events.append), None, wait)
    for _ in range(500):
        clock.now += 0.001
        queued.append(0.009)
        steps.step(1)
    steps.finish()
    metrics = Process(events).metrics()
    assert metrics["throughput"].value == pytest.approx(100)
    assert metrics["step_time_median"].value is None


def test_a_block_has_its_own_cpu_time_and_peak():
    assert len(b"x" * 400 * 2**20)  # an earlier, higher peak
    children, resident = psutil.Process().children(), psutil.Process().memory_info().rss
    with trainmark.monitor("busy", quiet=True) as run:
        began = time.process_time()
        assert len(b"x" * 200 * 2**20)
        while time.process_time() - began < 0.6:
            pass
        spent = time.process_time() - began
    assert run.result.value("cpu_time") == pytest.approx(spent, rel=0.1)
    assert run.result.value("peak_memory") - resident == pytest.approx(200 * 2**20, rel=0.25)
    assert run.result.value("throughput") is None
    assert psutil.Process().children() == children


def test_a_decorated_function_is_unchanged():
    run = trainmark.monitor("divide", quiet=True)

    @run
    def divide(a, *, by):
        return a / by

    @run
    async def later():
        run.step()
        return 5

    assert (divide(6, by=3), divide.__name__, asyncio.run(later())) == (2, "divide", 5)
    with pytest.raises(ZeroDivisionError):
        divide(1, by=0)
    assert [each.status for each in Store().results(print)] == ["ok", "ok", "failed"]
    with pytest.raises(trainmark.UsageError, match="inside"):
        run.step()


class Counting(BenchmarkMonitor):
    monitor_type, count = "counting", 0

    def monitor_running(self):
        self.count += 1

    def monitor_stats(self):
        return {"count": self.count}


def test_benchmark_util_writes_the_originals_file(tmp_path):
    monitors = [CPUMonitor, MemoryMonitor(), GPUMonitor, Counting]
    butil = BenchmarkUtil(model_name="EP 1", stats_save_path=tmp_path / "s", monitors=monitors)

    @butil.monitor
    def main(seconds: float):
        time.sleep(seconds)
        with butil.run.phase("train"):
            time.sleep(seconds)
        return "answer"

    assert main(0.2) == "answer"
    (file,) = (tmp_path / "s").iterdir()
    stats = json.loads(file.read_text())
    assert file.name == f"benchmark_EP_1_{stats['timestamp']}.json"
    assert list(stats) == [
        *("benchmark_name", "timestamp", "function_name", "function_annotations"),
        *("total_elapsed_time (secs)", "monitor_statistics", "internal_time"),
    ]
    assert 0.2 <= stats["internal_time"] <= stats["total_elapsed_time (secs)"] - 0.19
    found = stats["monitor_statistics"]
    assert 0 <= found["cpu_monitor"]["max_cpu_usage (%)"] <= 100
    memory = found["memory_monitor"]
    assert (
        10 < memory["memory_usage_per_second (MBps)"][0] <= memory["max_memory_usage (MB)"] + 1e-6
    )
    assert found["gpu_monitor"] == {"error": "Monitor was disabled"}
    assert found["counting"]["count"] >= 1


def test_benchmark_util_reports_no_crash_as_success(tmp_path):
    butil = BenchmarkUtil("crash", tmp_path / "s")
    with pytest.raises(ZeroDivisionError):
        butil.monitor(lambda: 1 / 0)()
    assert (butil.run.result.status, list((tmp_path / "s").iterdir())) == ("failed", [])


def test_the_default_wait_covers_jaxs_queue_and_starts_nothing():
    script = """
import jax
from trainmark.timing.step_timer import wait_for_devices
wait_for_devices()
assert not jax._src.xla_bridge.backends_are_initialized()
work = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: jax.numpy.sin(y @ y), x))
queued = work(jax.numpy.ones((400, 400)))
wait_for_devices()
assert queued.is_ready()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
