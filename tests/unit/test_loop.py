from types import SimpleNamespace

import pytest

from trainmark.core.reporter import Reporter
from trainmark.results.process import Process
from trainmark.timing import loop
from trainmark.timing.clocks import NoClock
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.timing.stopping import LoopOptions
from trainmark.training.state import Periodic, TrainState


class QueuedDevice:
    """Like a GPU: a step returns at once, and time passes only while waiting."""

    def __init__(self, monkeypatch):
        self.now = self.queued = 0.0
        self.waits, self.train_state = 0, TrainState()
        monkeypatch.setattr(loop, "time", self)

    def perf_counter(self):
        return self.now

    def step(self):
        self.train_state.step += 1
        self.queued += 60 if self.train_state.step == 1 else 0.01

    def wait(self):
        self.now, self.queued, self.waits = self.now + self.queued, 0.0, self.waits + 1

    def run(self, options, hooks=(), check=Check):
        events = []
        work = Workload(
            step=self.step, wait=self.wait, check=check, work_per_step=32, clock=NoClock()
        )
        run_loop(work, options, Reporter(events.append), hooks)
        return Process(events)


def test_queued_work_is_waited_for_at_block_ends_alone(monkeypatch):
    device = QueuedDevice(monkeypatch)
    metrics = device.run(
        LoopOptions(min_time=10, max_time=30, block_seconds=0.25, costly_ends=True)
    ).metrics()
    assert metrics["throughput"].value == pytest.approx(3200)
    assert metrics["compile_time"].value == pytest.approx(59.99)
    assert metrics["step_time_median"].value is None
    assert device.waits < device.train_state.step / 8


def test_hooks_run_on_their_steps_and_outside_the_timing(monkeypatch):
    device, ran = QueuedDevice(monkeypatch), []

    class Slow(Periodic):
        def run(self):
            ran.append(self.train_state.step)
            device.queued += 100
            self.mark_done()

    process = device.run(LoopOptions(steps=95, warmup=5), [Slow(device.train_state, 100 / 3)])
    assert ran == [34, 67, 100]
    assert process.metrics()["throughput"].value == pytest.approx(3200)


def test_a_pause_neither_slows_a_block_nor_gives_it_the_queued_work_for_nothing(monkeypatch):
    device, paused_at = QueuedDevice(monkeypatch), []
    step = device.step

    def pausing_step():
        step()
        if device.train_state.step == 50:
            paused_at.append(device.now + 500)
            device.now, device.queued = device.now + 1000, 0.0

    def between(start, end):
        return sum(1000 for moment in paused_at if start < moment < end)

    device.step = pausing_step
    monkeypatch.setattr(loop, "pauses", SimpleNamespace(between=between))
    process = device.run(LoopOptions(steps=95, warmup=5, max_time=30))
    assert (process.stop, process.metrics()["steps"].value) == ("length", 95)
    assert process.metrics()["throughput"].value == pytest.approx(3200)


def test_a_failed_check_ends_the_run_as_invalid(monkeypatch):
    device = QueuedDevice(monkeypatch)
    process = device.run(LoopOptions(steps=10**6), check=lambda: Check(error="wrong"))
    assert (process.failure.status, process.failure.message) == ("invalid", "wrong")
    assert device.train_state.step == 1
