import importlib.util
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from trainmark.timing.intervals import between_runs_factor, t_95
from trainmark.timing.meter import COMPILE, Meter
from trainmark.timing.stopping import LoopOptions, StoppingRule


def read(times):
    meter = Meter()
    for seconds in times:
        meter.add(1, seconds)
    return meter.read()


def noise(count, spread=0.01, seed=0):
    return 1 + spread * np.random.default_rng(seed).standard_normal(count)


def pace(times, options):
    stopping_rule = StoppingRule(options)
    while True:
        done, steps = stopping_rule.steps_done, stopping_rule.next_length()
        if reason := stopping_rule.add(steps, steps, float(np.sum(times[done : done + steps]))):
            return reason, stopping_rule


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 5, 9, 19, 200])
def test_students_t(degrees):
    assert t_95(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=3e-4)


def test_the_interval_between_processes_is_a_t_interval_on_logs():
    logs = np.log([100, 104, 97, 101])
    low, high = stats.t.interval(0.95, 3, logs.mean(), stats.sem(logs))
    assert between_runs_factor(np.exp(logs)) == pytest.approx(np.exp((high - low) / 2), rel=1e-4)


def test_the_rate_is_total_work_over_total_time():
    assert read([0.001, 1.999] * 20).rate == pytest.approx(1)


def test_a_lone_stall_counts():
    times = noise(100)
    times[30] = 101
    assert read(times).rate == pytest.approx(0.5, rel=0.05)


def test_a_slow_start_does_not_count():
    times = noise(100)
    times[:12] *= 3
    assert read(times).rate == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("fast_seconds", [3, 8, 20, 60, 86])
def test_a_run_that_slows_down_keeps_its_fast_start_and_is_not_steady(fast_seconds):
    times = np.r_[[0.05] * 20 * fast_seconds, [0.1] * 1000]
    _, stopping_rule = pace(
        np.r_[1, times * noise(len(times))], LoopOptions(min_time=90, max_time=90)
    )
    assert stopping_rule.warmup_steps == 1
    assert stopping_rule.reading.rate == pytest.approx(10 + 10 * fast_seconds / 90, rel=0.005)
    assert stopping_rule.reading.drift == pytest.approx(-0.5, abs=0.02)


def test_warm_up_ends_where_a_slow_start_gives_way_to_a_fast_stretch():
    reading = read(np.r_[[3.0] * 50, [0.5] * 100, [1.0] * 400] * noise(550))
    assert reading.warmup_blocks == 50
    assert reading.drift < 0


def test_regular_stalls_are_no_change_of_speed():
    assert read(np.tile(np.r_[[0.05] * 199, 5.05], 6) * noise(1200)).drift == 0


def test_compilation_never_counts():
    meter = Meter()
    meter.add(1, 500, COMPILE)
    assert meter.read() is None
    meter.add(1, 2)
    assert meter.read().rate == 0.5


def test_too_few_blocks_give_no_interval():
    assert read(noise(9)).interval is None


def test_a_device_that_slows_is_not_steady():
    assert read(noise(200) * np.linspace(1, 1.3, 200)).drift < -0.05
    assert read(noise(200)).drift == 0


def test_a_quiet_run_stops_on_precision_but_not_before_min_time():
    reason, stopping_rule = pace(0.05 * noise(9000), LoopOptions(min_time=10, max_time=30))
    assert reason == "precision"
    assert 10 <= stopping_rule.reading.seconds < 15
    assert stopping_rule.reading.margin <= 0.02


def test_a_noisy_run_stops_at_max_time():
    reason, stopping_rule = pace(0.5 * np.abs(noise(9000, spread=0.5)), LoopOptions(max_time=30))
    assert reason == "max_time"
    assert 30 <= stopping_rule.reading.seconds < 33


@pytest.mark.parametrize("seed", range(20))
def test_fixed_counts_are_exact(seed):
    rng = np.random.default_rng(seed)
    steps, warmup = int(rng.integers(1, 500)), int(rng.integers(0, 30))
    options = LoopOptions(steps=steps, warmup=warmup, compile_steps=3, costly_ends=bool(seed % 2))
    reason, stopping_rule = pace(rng.uniform(0.001, 0.1, 600), options)
    assert (reason, stopping_rule.warmup_steps, stopping_rule.reading.work) == (
        "length",
        warmup,
        steps,
    )


def test_fixed_steps_still_leave_out_a_plainly_slow_start():
    _, stopping_rule = pace(np.r_[[1.0] * 8, 0.1 * noise(100)], LoopOptions(steps=40))
    assert stopping_rule.reading.work == 40
    assert stopping_rule.reading.rate == pytest.approx(10, rel=0.02)


def test_intervals_cover_the_truth_through_the_stopping_rule():
    path = Path(__file__).parents[2] / "perf" / "interval_coverage.py"
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("c", path)
    )
    spec.loader.exec_module(module)
    covered, total = module.coverage(series=400, seed=1)["all"]
    assert 0.92 <= covered / total <= 0.99
