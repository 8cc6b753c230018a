import numpy as np
import pytest

from trainmark.stats.change_points import change_points
from trainmark.store import read_verdicts

GATE = "baseline: history, tolerance: 3%"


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


def test_only_comparable_runs_share_a_history(make, check):
    make(1), make(1, version="2.5", steps=9, machine={"hostname": "two"}, image="new", trace="t")
    make(1, threads=2), make(1, precision="bf16"), make(1, machine={"usable_cores": 4})
    make(1, status="failed"), make(1, label={"ab_side": "b"})
    assert "has 2 comparable run(s)" in check(make(1), GATE).judgements[0].reason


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


@pytest.mark.parametrize(
    "levels", [[(1000, 4), (900, 8)], [(1000, 4), (975, 4), (950, 4), (925, 4), (900, 8)]]
)
def test_a_start_that_did_not_last_is_still_the_measure(make, check, levels):
    for rate in noisy(6, *levels, noise=0.002):
        make(rate)
    (found,) = check(make(900), GATE).judgements
    assert (found.verdict, round(found.reference, -1)) == ("fail", 1000)


def test_a_short_lucky_spell_is_not(make, check):
    for rate in noisy(6, (1000, 8), (1100, 4), (1000, 8), noise=0.002):
        make(rate)
    assert check(make(1000), GATE).verdict == "pass"


def test_a_slow_run_that_nobody_judged_does_not_blind_the_gate(make, check):
    for rate in noisy(7, (1000, 6), (500, 1), (1000, 3), (600, 1)):
        make(rate)
    assert [check(make(rate), GATE).verdict for rate in (900, 1000)] == ["fail", "pass"]


@pytest.mark.parametrize("is_judged", [False, True])
@pytest.mark.parametrize(
    ("latest", "verdict"),
    [([96], "inconclusive"), ([96, 96], "fail"), ([90], "fail"), ([100], "pass")],
)
def test_a_dip_that_recurs_and_recovers_is_noise(make, check, is_judged, latest, verdict):
    gate = "baseline: history, tolerance: 2%"
    earlier = [100, 100.1, 99.9, 100, 100.1, 100, 96, 100, 99.9, 96, 100, 100.1, 96, 100, 100]
    for rate in earlier + latest[:-1]:
        run = make(rate)
        if is_judged and rate == 96:
            check(run, gate)
    assert check(make(latest[-1]), gate).verdict == verdict


def test_another_gate_file_does_not_wipe_out_a_failure(make, check, store):
    run = make(1000)
    for gate in ("min: 2000", "max: 1", "max: 3000"):
        check(run, gate)
    assert [each["verdict"] for each in read_verdicts(store / run.id)] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("name", "automatic", "old", "new"),
    [("device", "auto", "gpu", "cpu"), ("batch_size", None, 64, 8)],
)
def test_a_run_that_chose_otherwise_starts_no_new_history(make, check, name, automatic, old, new):
    def chose(value, rate):
        machine = {"gpu": {"name": "A10G"}} if value == "gpu" else {}
        return make(rate, machine=machine, asked={name: automatic}, **{name: value})

    for rate in noisy(8, (1000, 8)):
        chose(old, rate)
    since, *_ = [chose(new, rate) for rate in noisy(8, (100, 8))]
    (found,) = check(chose(new, 100), GATE).judgements
    assert (found.verdict, f"{name}: {old} → {new}" in found.reason) == ("error", True)
    assert check(chose(old, 1000), GATE).verdict == "pass"
    assert check(chose(new, 100), f"{GATE}, since: {since.id}").verdict == "pass"
    assert check(make(100, **{name: new}), GATE).verdict == "pass"


def test_repeats_are_not_spent_on_the_noise_between_days(make, check):
    for day in noisy(9, (1, 12), noise=0.03):
        make(day * 999, day * 1000, day * 1001)
    outcome = check(make(999, 1000, 1001), GATE, again=lambda *_: pytest.fail("repeated"))
    assert outcome.verdict == "inconclusive"
    assert "More repeats would not help" in outcome.judgements[0].reason


def test_one_more_run_of_an_old_image_does_not_restart_the_history(make, check):
    for image, rate, count in (("v1", 1000, 8), ("v2", 980, 8), ("v1", 1000, 1), ("v3", 960, 8)):
        for each in noisy(2, (rate, count), noise=0.001):
            make(each, image=image)
    assert check(make(960, image="v3"), GATE).verdict == "fail"
