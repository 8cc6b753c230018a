"""What shares a chart, and what a curve keeps."""

import numpy as np
import pytest

from trainmark import Metric
from trainmark.core.events import ChannelSeries, MonitorSeries, ProcessStarted, encode
from trainmark.interop.importing import import_logs
from trainmark.report.entries import entries_of
from trainmark.report.html import charts
from trainmark.report.html.charts import points_of
from trainmark.report.html.curves import kept_points, timelines
from trainmark.store import Store
from trainmark.store.selection import select_runs


def stored_points():
    return points_of(entries_of(select_runs(Store(), [], pytest.fail), pytest.fail))


def values(found):
    return [[p["value"] for line in each["lines"] for p in line["points"]] for each in found]


def test_bars_share_a_unit_and_say_what_differs(add_run):
    add_run(1.0)
    add_run(2.0, spec={"prefetch": 7, "seed": 3}, requested={"prefetch": 7, "seed": 3})
    add_run(3.0, machine={"hostname": "other"})
    add_run(4.0, spec={"optimizer": "adam"})
    add_run(5.0, "tokens/s")
    add_run(6.0, status="timeout")
    same_work = charts.across_setups(stored_points())
    assert values(same_work) == [[1, 2, 3], [4], [5]]
    assert "optimizer=adam" in same_work[1]["subtitle"]
    labels = [line["label"] for line in same_work[0]["lines"]]
    assert "prefetch=7" in labels[1]
    assert "seed" not in labels[1]
    assert "host=other" in labels[2]
    same_setup = charts.across_work(stored_points())
    assert values(same_setup) == [[1, 2, 4], [3], [5]]
    assert same_setup[0]["lines"][2]["label"].endswith("optimizer=adam")


def test_scaling_needs_the_same_work_and_threads_on_each_device(add_run):
    add_run(1.0)
    add_run(2.0, spec={"devices": 2})
    sharded = {"devices": 2, "hosts_count": 2, "strategy": "sharded"}
    add_run(3.0, spec=sharded, requested=sharded)
    add_run(4.0, spec={"devices": 2, "threads": 9})
    add_run(5.0, spec={"devices": 2, "batch_size": 2})
    (chart,) = charts.scaling(stored_points())
    lines = {e["label"]: [(p["x"], p["value"]) for p in e["points"]] for e in chart["lines"]}
    assert lines == {"allreduce": [(1, 1), (2, 2)], "sharded, 2 on each host": [(1, 1), (4, 3)]}


def test_bandwidth_draws_directions_and_keeps_unlike_headlines_apart(add_run):
    names = ("triad", "copy", "triad_stddev", "triad_rank_0")
    metrics = {name: Metric(1.0, "GB/s", "higher") for name in names}
    for size, device in ((1024, "cpu"), (4096, "cpu"), (4096, "gpu")):
        spec = {"size": [size], "memory": None, "device": device}
        add_run(1.0, "GB/s", benchmark="bandwidth", spec=spec, metrics=metrics)
    on_cpu, _ = charts.bandwidth(stored_points())
    lines = {line["label"]: [point["x"] for point in line["points"]] for line in on_cpu["lines"]}
    assert lines == {"triad": [1024, 4096], "copy": [1024, 4096]}
    assert values(charts.across_setups(stored_points())) == [[1], [1], [1]]


def test_logs_have_their_own_clock_and_are_never_called_the_same_work(tmp_path):
    files = [tmp_path / "a.log", tmp_path / "b.log"]
    for rate, file in zip((100, 200), files, strict=True):
        line = "Epoch[0] Batch [{}-{}]\tSpeed: {}.00 samples/sec\n"
        file.write_text("".join(line.format(n, n + 10, rate) for n in range(0, 200, 10)))
    imported = import_logs(files, Store())
    assert sorted(values(charts.across_setups(stored_points()))) == [
        [pytest.approx(100)],
        [pytest.approx(200)],
    ]
    (timeline,) = timelines(imported[0].folder, 1000)
    assert timeline["axis"] == "Time of the logged steps (s)"
    assert timeline["phases"][-1][1] == timeline["curves"][0]["time"][-1]


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_spikes_and_ends_within_its_budget(seed):
    random = np.random.default_rng(seed)
    series, most = random.normal(size=random.integers(50, 20_000)), int(random.integers(40, 400))
    spike, dip = random.choice(len(series), 2, replace=False)
    series[[spike, dip]] = 50, -50
    kept = kept_points(series, most)
    assert len(kept) <= most
    assert {0, spike, dip, len(series) - 1} <= set(kept)
    assert (np.diff(kept) > 0).all()


def test_each_gpu_has_a_curve_and_a_cut_last_line_is_ignored(tmp_path):
    busy = ChannelSeries(unit="fraction", kind="gauge", mean=[0.5, None, 1], peak=[1, None, 1])
    channels = {f"GPU-{n}234-abcd/utilization": busy for n in "01"}
    channels["GPU-0/power"] = ChannelSeries(unit="W", kind="gauge", missing_because="No sensor.")
    times = {"start": [100, 101, 102], "end": [101, 102, 103]}
    series = MonitorSeries(monitor="gpu", missing_because=None, channels=channels, **times)
    lines = encode(ProcessStarted(time=100)) + encode(series)
    (tmp_path / "events.jsonl").write_text(lines + '{"event": "blo')
    (timeline,) = timelines(tmp_path, 1000)
    assert [(c["panel"], c["name"], c["time"], c["value"]) for c in timeline["curves"]] == [
        ("GPU busy (%)", f"GPU-{device}234", [1, 3], [50, 100]) for device in "01"
    ]
