"""Series, their summaries by phase, and the monitors that read stand-ins for kernel files."""

import io
import json
import os

import pytest

from trainmark.core.events import Reporter
from trainmark.core.result import Metric
from trainmark.machine import limits
from trainmark.monitors import MONITORS, contention, make_monitors, rapl, series
from trainmark.monitors.base import Channel, Monitor, Target
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.sampler import Sampler
from trainmark.monitors.track import Track
from trainmark.results.monitors import Span, efficiency, find_spans, summarise


@pytest.fixture
def target():
    target = Target(Tree(os.getpid()), os.environ)
    target.tree.refresh()
    return target


@pytest.mark.parametrize("name", MONITORS)
def test_a_monitor_gives_figures_or_a_reason(name, target):
    channel = io.StringIO()
    sampler = Sampler([each for each in make_monitors() if each.name == name], target, 10)
    sampler.start()
    sampler.finish(Reporter(channel))
    (event,) = map(json.loads, channel.getvalue().splitlines())  # a failure would add a note
    assert event["missing_because"] or event["channels"]


def test_a_long_series_stays_small_and_keeps_its_figures(monkeypatch):
    monkeypatch.setattr(series, "MOST_POINTS", 512)
    track = Track(Monitor(), 0.1)
    for index in range(30_000):
        track.add(index / 10, {"x": 999 if index == 12_345 else 10 if index % 5 == 0 else 0})
    event = track.to_event()
    found = summarise([([event], [])])["Monitor"]["channels"]["x"]
    assert len(event["start"]) <= 512
    assert (found["mean"], found["p95"], found["peak"]) == (pytest.approx(2.03, abs=0.01), 10, 999)


def test_phases_follow_the_blocks_and_evaluations():
    blocks = [{"time": time, "seconds": 1} for time in (3, 4, 7)]
    assert find_spans(0, 8, blocks[:1], blocks[1:], [{"time": 6, "seconds": 2}]) == [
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
    summaries = summarise([([event], [Span(event["start"][2], event["end"][3], "measure")])])
    assert summaries["rapl"]["channels"]["energy"]["total"] == 220
    metric, _ = efficiency(summaries, Metric(500, "images/s"))
    assert (metric.value, metric.unit) == (pytest.approx(5), "images/J")


def test_rapl_counts_packages_alone_and_survives_wrapping(tmp_path, monkeypatch, target):
    for zone, name in (("0", "package-0"), ("0:0", "core"), ("1", "psys")):
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        for file, text in (
            ("name", name),
            ("energy_uj", 9_000_000),
            ("max_energy_range_uj", 10**7),
        ):
            (folder / file).write_text(f"{text}\n")
    monkeypatch.setattr(rapl, "POWERCAP", tmp_path)
    monitor = rapl.Rapl()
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
    monkeypatch.setattr(contention, "STAT", tmp_path / "stat")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "allowed_cpus", lambda: {1})
    monitor = contention.Contention()
    monitor.start(target)
    assert monitor.sample() == {"other_processes": 4, "steal": 0.5, "throttled": 1.5}
