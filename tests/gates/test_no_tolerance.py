"""A gate without a tolerance asks whether the run is measurably slower."""

from collections import Counter

import numpy as np
import pytest

from trainmark.gates.baselines import save_baseline
from trainmark.stats.change_points import SHIFT_SHARE, date_slowdown, find_shift

GATE = "baseline: history"
SPREAD = [1.0, 0.97, 1.03, 1.045, 0.955, 1.015, 0.985, 0.96, 1.04, 1.0]  # about 3%


@pytest.fixture
def history(make):
    return lambda level, count, **options: [
        make(level * SPREAD[at % len(SPREAD)], **options) for at in range(count)
    ]


@pytest.mark.parametrize(
    ("rate", "verdict"), [(1100, "pass"), (970, "pass"), (925, "inconclusive"), (850, "fail")]
)
def test_it_passes_unless_there_is_a_sign_of_a_slowdown(history, make, check, rate, verdict):
    history(1000, 20)
    assert check(make(rate), GATE).verdict == verdict


@pytest.mark.parametrize(("metric", "worse"), [("throughput", "slower"), ("wall_time", "higher")])
def test_a_pass_says_what_a_tolerance_would_have_proved(history, make, check, metric, worse):
    history(1000, 20, metric=metric)
    run, gate = make(1000, metric=metric), f"{GATE}, metric: {metric}"
    (found,) = check(run, gate).judgements
    assert (found.verdict, found.limit, found.first_slow_run) == ("pass", None, None)
    assert f"% {worse}." in found.reason.partition("rules out")[2]
    strict = [f"{gate}, tolerance: {found.ruled_out * scale:.4f}" for scale in (0.8, 1.01)]
    assert [check(run, each).verdict for each in strict] == ["inconclusive", "pass"]


def test_noise_that_could_hide_a_fifth_is_no_pass(make, check):
    for share in SPREAD:
        make(1000 * share**4)
    (found,) = check(make(1000), GATE).judgements
    assert (found.verdict, found.ruled_out) == ("inconclusive", None)
    assert "too noisy to rule out 20% slower" in found.reason


def test_a_metric_without_noise_may_move_by_under_one_percent(make, check):
    for _ in range(6):
        make(1000)
    assert [check(make(rate), GATE).verdict for rate in (1000, 999, 980)] == [
        *("pass", "pass", "fail")
    ]


def test_a_baseline_allows_for_another_day(make, check, tmp_path):
    save_baseline(tmp_path / "base.json", [make(1000, 1001, 999, 1000)])
    verdicts = [check(make(rate), "baseline: base.json").verdict for rate in (980, 950)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize("gate", [GATE, f"{GATE}, tolerance: 3%"])
@pytest.mark.parametrize("is_each_checked", [False, True])
def test_a_slowdown_is_dated_at_every_age(history, make, check, gate, is_each_checked):
    history(1000, 10), make(500), make(500)  # an earlier one, which ended
    good, slow = history(1000, 10)[-1], []
    for rate in (800, 790, 810, 805, 780):
        slow.append(make(rate))
        if is_each_checked or len(slow) in (2, 5):
            (found,) = check(slow[-1], gate).judgements
            assert (found.last_good_run, found.first_slow_run) == (good.id, slow[0].id)
            assert (slow[0].id in found.reason) == (len(slow) > 1)
    assert check(make(1000), GATE).verdict == "pass"


def test_a_shift_within_the_noise_fails_until_it_is_undone(history, make, check):
    history(1000, 20)
    verdicts = [check(run, GATE).verdict for run in history(950, 20)]
    assert (verdicts[0], set(verdicts[-8:]) <= {"fail", "inconclusive"}) == ("pass", True)
    (found,) = check(make(950), GATE).judgements
    assert (found.verdict, "average of the last" in found.reason) == ("fail", True)
    undone = [check(make(1000), GATE).verdict for _ in range(3)]
    assert undone == ["inconclusive", "pass", "pass"]


def test_small_steps_cannot_add_up(make, check):
    for at in range(45):
        run = make(1000 * SPREAD[at % len(SPREAD)] * 0.995 ** max(at - 15, 0))
    assert check(run, GATE).verdict == "fail"


def test_seeded_series_keep_to_the_error_rate_and_are_dated():
    rng, counts = np.random.default_rng(0), Counter()
    for age in [1, 2, 5] * 100:
        gains = rng.normal(0, 0.03, 20 + age)
        if shift := find_shift(gains, range(len(gains) - 1)):
            counts["false"] += shift.gain.p_value(0) * shift.candidates / SHIFT_SHARE < 0.05
        gains[20:] -= 0.16
        counts["dated"] += date_slowdown(gains, range(20), -0.16) == 20
    assert counts["false"] <= 6
    assert counts["dated"] >= 285
