import numpy as np
import pytest

from trainmark.analysis.history import change_points, histories

GATE = "baseline: history"


def noisy(seed, *levels, noise=0.004):
    values = np.concatenate([np.full(count, float(level)) for level, count in levels])
    return (values * np.exp(np.random.default_rng(seed).normal(0, noise, len(values)))).tolist()


@pytest.mark.parametrize("count", [8, 30, 200])
def test_steady_series_seldom_show_a_change(count):
    assert sum(bool(change_points(noisy(s, (1, count), noise=0.05))) for s in range(200)) <= 6


def test_changes_are_found_where_they_are():
    assert change_points(noisy(0, (100, 500), (90, 4), (100, 296), (103, 200))) == [500, 504, 800]
    assert change_points([1.0] * 5 + [2.0] * 5) == [5]
    assert change_points([0.0] * 5 + [2.0] * 5) == [5]
    assert change_points(noisy(0, (100, 20), (50, 1), (100, 20))) == []
    assert change_points(noisy(0, (100, 20), (100.3, 20), noise=0.0001)) == []
    assert change_points([]) == change_points([3.0] * 9) == []


def test_only_like_runs_share_a_history(make):
    like = [make(1), make(1, version="2.5", steps=9, machine={"hostname": "two"}, image="new")]
    unlike = [make(1, threads=2), make(1, precision="bf16"), make(1, machine={"usable_cores": 4})]
    others = [make(1, status="failed"), make(1, label={"ab_side": "b"})]
    found = histories([*others, *reversed(like), *unlike])
    assert list(found.values()) == [like, *([run] for run in unlike)]


def test_a_history_must_be_long_enough_and_holds_no_failures(make, check):
    verdicts = [check(make(rate), GATE).verdict for rate in noisy(1, (1000, 12))]
    assert verdicts[:5] == ["inconclusive"] * 5
    assert verdicts[-3:] == ["pass"] * 3
    assert [check(make(900), GATE).verdict for _ in range(8)] == ["fail"] * 8
    assert check(make(1000), GATE).verdict == "pass"


def test_later_runs_are_no_history(make, check):
    first, *_ = [make(rate) for rate in noisy(1, (1000, 12))]
    assert check(first, GATE).verdict == "inconclusive"


def test_small_slowdowns_add_up_until_they_are_accepted(make, check):
    runs = [make(rate) for rate in noisy(2, (1000, 10), (980, 10), (960, 10), noise=0.002)]
    assert check(runs[19], GATE).verdict == "pass"
    (found,) = check(runs[-1], GATE).judgements
    assert (found.verdict, round(found.reference, -1)) == ("fail", 1000)
    assert check(make(960), f"{GATE}, since: {runs[20].id}").verdict == "pass"


def test_a_lasting_shift_fails_where_one_run_could_not(make, check):
    runs = [make(rate) for rate in noisy(3, (1000, 30), (940, 20), noise=0.02)]
    (found,) = check(make(940), GATE).judgements
    assert found.verdict == "fail"
    assert f"since {runs[30].id}" in found.reason
    assert check(make(1040), GATE).verdict == "pass"


def test_images_side_by_side_keep_their_own_history(make, check):
    for rate in noisy(4, (1000, 8), noise=0.002):
        make(rate, image="fast"), make(rate / 2, image="slow")
    verdicts = [check(make(500, image=image), GATE).verdict for image in ("slow", "fast")]
    assert verdicts == ["pass", "fail"]


def test_slowdowns_add_up_across_images(make, check):
    for index, rate in enumerate(noisy(2, (1000, 10), (980, 10), (960, 10), noise=0.002)):
        make(rate, image=f"v{index // 10}")
    assert check(make(960, image="v2"), GATE).verdict == "fail"


def test_one_process_is_less_sure_than_the_history_s_many(make, check):
    for shift in noisy(5, (1, 10), noise=0.001):
        make(*(shift * rate for rate in (900, 950, 1000, 1050, 1100)))
    assert check(make(900), GATE).verdict == "inconclusive"
