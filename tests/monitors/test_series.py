"""Series, their summaries by phase, and the monitors that read stand-ins for kernel files."""

import os
import subprocess
import sys
import tempfile

import pytest

from trainmark.core import pauses
from trainmark.core.events import Block
from trainmark.core.reporter import Reporter
from trainmark.core.result import Metric
from trainmark.machine import limits
from trainmark.monitors import MONITORS, make_monitors, system
from trainmark.monitors.base import Channel, Monitor, Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Sampler, Track
from trainmark.results.monitors import Span, efficiency, find_spans, summarise


@pytest.fixture
def target():
    target = Target(Tree(os.getpid()), os.environ)
    target.tree.refresh()
    return target


def sampled(name, target, work=lambda: None):
    """The series of one built-in monitor, and any notes."""
    events = []
    sampler = Sampler([each for each in make_monitors() if each.name == name], target, 10)
    sampler.start()
    work()
    sampler.finish(Reporter(events.append))
    return events


@pytest.mark.parametrize("name", MONITORS)
def test_no_built_in_monitor_fails(name, target):
    (series,) = sampled(name, target)  # a failure would add a note
    assert series.missing_because or series.channels


@pytest.fixture
def child():
    """A process that holds 100 MiB and then, on a line of input, computes for 0.2 s."""
    source = """
import time
held = b"x" * 100 * 2**20
input("\\n")
end = time.process_time() + 0.2
while time.process_time() < end:
    pass
input("\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", source], bufsize=0, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_the_cpu_monitor_counts_a_known_load(child):
    def compute():
        child.stdin.write(b"\n")
        child.stdout.readline()

    (series,) = sampled("cpu", Target(Tree(child.pid), {}), compute)
    assert series.channels["cores"].integral == pytest.approx(0.2, abs=0.03)


def test_the_memory_monitor_sees_a_known_allocation(child):
    (series,) = sampled("memory", Target(Tree(child.pid), {}))
    assert 100 <= max(series.channels["used"].peak) / 2**20 <= 125


def test_the_disk_monitor_counts_storage_and_not_the_page_cache(monkeypatch, target):
    text = "rchar: {read}9\nread_bytes: {read}\nwrite_bytes: {written}\ncancelled_write_bytes: 7\n"
    counts = {"read": 100, "written": 200}
    monkeypatch.setattr(system, "read_proc", lambda _: text.format(**counts).encode())
    target.tree.members = {os.getpid(): None}  # without other tests' children
    target.tree.refresh = lambda: None
    (series,) = sampled("disk", target, lambda: counts.update(read=4196, written=1200))
    assert totals(series) == pytest.approx({"read": 4096, "written": 1000})


def test_the_network_monitor_counts_physical_interfaces_alone(tmp_path, monkeypatch, target):
    def write(received, sent):
        rows = (f"{name}: {received} {'1 ' * 7}{sent} {'1 ' * 7}" for name in ("lo", "eth0", "br0"))
        (tmp_path / "next").write_text("\n".join(["header", "header", *rows]))
        (tmp_path / "next").replace(tmp_path / "dev")

    write(10, 20)
    (tmp_path / "eth0/device").mkdir(parents=True)
    monkeypatch.setattr(system, "NETWORK_COUNTERS", tmp_path / "dev")
    monkeypatch.setattr(system, "INTERFACES", tmp_path)
    (series,) = sampled("network", target, lambda: write(510, 90))
    assert totals(series) == pytest.approx({"received": 500, "sent": 70})


def totals(series):
    return {name: channel.integral for name, channel in series.channels.items()}


def test_a_long_series_stays_small_and_keeps_its_figures(monkeypatch):
    monkeypatch.setattr("trainmark.monitors.sampler.MAX_POINTS", 512)
    track = Track(Monitor(), 0.1)
    for index in range(30_000):
        track.add(index / 10, {"x": 999 if index == 12_345 else 10 if index % 5 == 0 else 0})
    event = track.to_event()
    found = summarise([([event], [])])["Monitor"].channels["x"]
    assert len(event.start) <= 512
    assert (found.mean, found.p95, found.peak) == (pytest.approx(2.03, abs=0.01), 10, 999)


def test_phases_follow_the_blocks_and_evaluations():
    blocks = [Block(time=time, steps=1, work=1, seconds=1) for time in (3, 4, 7)]
    assert find_spans(0, 8, blocks[:1], blocks[1:], [Span(4, 6, "evaluation")]) == [
        (0, 2, "startup"),
        (2, 3, "warmup"),
        (3, 4, "measure"),
        (4, 6, "evaluation"),
        (6, 7, "measure"),
        (7, 8, "finish"),
    ]


def test_work_per_joule_uses_the_measured_phase_alone():
    meter = Monitor()
    meter.name, meter.channels = "rapl", {"energy": Channel("W", "rate")}
    track = Track(meter, 1)
    for second, joules in enumerate([0, 10, 20, 120, 220]):
        track.add(second, {"energy": joules})
    event = track.to_event()
    summaries = summarise([([event], [Span(event.start[2], event.end[3], "measure")])])
    assert summaries["rapl"].channels["energy"].total == 220
    metric, _ = efficiency(summaries, Metric(500, "images/s"))
    assert (metric.value, metric.unit) == (pytest.approx(5), "images/J")


def test_what_a_counter_gains_in_another_side_s_turn_is_left_out(monkeypatch):
    joules, meter = iter([0, 10, 1010, 1015, 3015, 3020]), Monitor()
    meter.channels, meter.sample = (
        {"energy": Channel("W", "rate")},
        lambda: {"energy": next(joules)},
    )
    monkeypatch.setattr(pauses, "_descriptor", None)
    with tempfile.TemporaryFile() as file:
        pauses.attach(file.fileno())
        (track := Track(meter, 1)).sample()
        for _ in range(2):
            pauses.record(True)
            track.mark_wait()
            track.mark_wait()
            pauses.record(False)
        track.sample()
    assert track.to_event().channels["energy"].integral == pytest.approx(20)


def test_rapl_counts_packages_alone_and_survives_wrapping(tmp_path, monkeypatch, target):
    for zone, name in (("0", "package-0"), ("0:0", "core"), ("1", "psys")):
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        for file, text in (
            ("name", name),
            ("energy_uj", 9_000_000),
            ("max_energy_range_uj", 10**7),
        ):
            (folder / file).write_text(f"{text}\n")
    monkeypatch.setattr(system, "POWERCAP", tmp_path)
    monitor = system.Rapl()
    monitor.start(target)
    for file in tmp_path.glob("*/energy_uj"):
        file.write_text("2000000")
    assert monitor.sample() == {"energy": 3}


def test_contention_reads_the_allowed_cores_and_the_quota(tmp_path, monkeypatch, target):
    files = {
        "stat": "cpu 9 9 9 9 9 9 9 9 9\ncpu0 900 0 0 0 0 0 0 900 0\ncpu1 300 0 100 0 0 0 0 50 0\n",
        "membership": "0::/",
        "cpu.max": "50000 100000",
        "cpu.stat": "nr_throttled 3\nthrottled_usec 1500000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "STAT", tmp_path / "stat")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "allowed_cpus", lambda: {1})
    monitor = system.Contention()
    monitor.start(target)
    assert monitor.sample() == {"other_processes": 4, "steal": 0.5, "throttled": 1.5}
