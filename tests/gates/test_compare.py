import dataclasses
import json
import math
import random
import sys
from types import SimpleNamespace

import pytest
import scipy.stats
from support import cli

from trainmark.cli.compare import side_spec
from trainmark.compare.comparison import Question, compare_stored
from trainmark.compare.fleet import compare_fleet, fleet_verdict
from trainmark.compare.pairs import INTERIM_ANALYSES, compare_setups, run_pairs
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Paused
from trainmark.core.result import Metric
from trainmark.results.comparable import belongs_in_history
from trainmark.spec import make_spec
from trainmark.stats.estimates import holm
from trainmark.store import Store

PRINTS = [sys.executable, "-S", "-c", "import sys; print('rate', int(sys.argv[1]))"]
PATTERN = ["--pattern", r"rate (\S+)", "--no-monitors"]


def test_holm_steps_down_and_stops():
    assert holm([0.004, 0.001, 0.5, 0.006], [0.01] * 4) == [0.01 / 3, 0.01 / 4, 0.01 / 3, 0.01 / 3]


def test_two_single_runs_claim_no_significance(make):
    a, b = make(1000, within=(999, 1001)), make(500, within=(499, 501), version="2.5", threads=2)
    done = cli("compare", a.id, b.id, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["significant"]) == (4, "inconclusive", None)
    assert (found["ratio"]["value"], found["interval"]) == (0.5, "within_run")
    assert [each["name"] for each in found["differences"]] == ["threads", "framework_version"]
    assert found["reason"].startswith("B measured 50% worse than A.")
    close, vague = make(990, within=(980, 1000)), make(990, within=(700, 1400))
    assert [cli("compare", a.id, each.id).returncode for each in (close, vague)] == [0, 4]
    done = cli("compare", a.id, close.id, "--tolerance", "3%")
    assert done.returncode == 4
    assert "cannot show the noise between processes" in done.stdout


def test_a_comparison_that_could_have_failed_exits_with_its_verdict(make):
    assert cli("compare", make(900, 1000, 1100).id, make(800, 900, 1000).id).returncode == 4


def test_a_side_that_changes_its_work_is_an_error(make):
    def measure(side, pair):
        return make(2000, batch_size=8) if side == "b" and pair else make(1000)

    found = run_pairs(measure, Question(), lambda done: done < 3, random.Random(0))
    assert (found.verdict, "batch_size" in found.reason) == ("error", True)


def test_repeats_give_a_t_interval(make):
    old, new = (1000, 1010, 990, 1005), (900, 910, 895, 890)
    found = compare_stored([make(*old)], [make(*new)], Question())
    logs = ([math.log(rate) for rate in side] for side in (new, old))
    expected = scipy.stats.ttest_ind(*logs).confidence_interval(0.98)
    assert (found.verdict, found.significant) == ("fail", True)
    assert [found.ratio.low, found.ratio.high] == pytest.approx(list(map(math.exp, expected)), 1e-4)


def test_a_shorter_time_is_a_ratio_above_one(make):
    a, b = make(10, 10.1, 9.9, metric="wall_time"), make(5, 5.05, 4.95, metric="wall_time")
    found = compare_stored([a], [b], Question("wall_time"))
    assert (found.verdict, found.ratio.value) == ("pass", pytest.approx(2))


def test_runs_of_other_work_are_compared_only_on_request(make):
    a, b = make(1000), make(2000, batch_size=8)
    with pytest.raises(UsageError, match="--may-differ batch_size"):
        compare_stored([a], [b], Question())
    assert compare_stored([a], [b], Question(may_differ=("batch_size",))).ratio.value == 2
    short, long = (make(steps, metric="wall_time", steps=steps) for steps in (10, 100))
    with pytest.raises(UsageError, match="--may-differ steps"):
        compare_stored([long], [short], Question("wall_time"))
    with pytest.raises(UsageError, match="several setups"):
        compare_stored([a, b], [a], Question())
    with pytest.raises(RunError, match="timeout"):
        compare_stored([a], [make(1000, status="timeout")], Question())


@pytest.fixture
def pairs(make):
    """A comparison under 3% noise and a steady drift, and the order in which its sides ran."""
    blank = make(1)

    def pairs(seed, speed, most=20, interrupt_at=None):
        rng, order = random.Random(seed), []

        def measure(side, pair):
            if pair == interrupt_at:
                raise KeyboardInterrupt
            order.append(side)
            rate = math.exp(rng.gauss(-0.005 * len(order), 0.03)) * (speed if side == "b" else 1)
            return dataclasses.replace(blank, metrics={"throughput": Metric(rate, "/s", "higher")})

        return run_pairs(measure, Question(), lambda done: done < most, rng), order

    return pairs


def test_pairs_keep_their_error_rate_and_find_a_slowdown(pairs):
    at_the_tolerance = [pairs(seed, 0.97)[0].verdict for seed in range(200)]
    assert max(map(at_the_tolerance.count, ("pass", "fail"))) <= 5
    slower = [pairs(seed, 0.9)[0] for seed in range(100)]
    assert sum(each.verdict == "fail" for each in slower) >= 95
    assert {each.pairs for each in slower} <= set(INTERIM_ANALYSES)


def test_the_smallest_detectable_change_is_found_about_four_times_in_five(pairs):
    least = sum(pairs(seed, 0.97, most=7)[0].smallest_detectable for seed in range(50)) / 50
    assert 65 <= sum(pairs(s, 1 - least, most=7)[0].verdict == "fail" for s in range(100)) <= 92


def test_the_order_is_random_and_an_interruption_keeps_the_figures(pairs):
    found, order = pairs(0, 0.97, interrupt_at=10)
    assert {"".join(order[at : at + 2]) for at in range(0, 20, 2)} == {"ab", "ba"}
    assert (found.verdict, found.was_interrupted, found.pairs) == ("inconclusive", True, 10)
    assert "was_interrupted" not in found.to_dict()


def test_a_pause_uses_none_of_the_budget(make, monkeypatch):
    now = 0.0

    def run_spec(spec, store, listener):
        nonlocal now
        now += 101
        listener(Paused(100))
        return [make(1000)]

    monkeypatch.setattr("trainmark.compare.pairs.run_spec", run_spec)
    monkeypatch.setattr("trainmark.compare.pairs.time", SimpleNamespace(monotonic=lambda: now))
    spec = make_spec("watch", {"command": ["true"]})
    assert compare_setups(spec, spec, Question(), 7, Store(), print).pairs == 3


def test_a_side_s_options_come_after_the_common_ones():
    common = ["input", "--data", "d", "--threads", "2", "--env", "A=1", "--env", "B=1"]
    spec = side_spec(common, [], "--threads 1 --env 'B=two words' --with torch==2.4", "--a")
    assert (spec.benchmark, spec.data, spec.threads, spec.with_) == (
        "input",
        "d",
        1,
        ("torch==2.4",),
    )
    assert spec.env == {"A": "1", "B": "two words"}
    assert side_spec(["--threads", "2", "--compile"], [], "", "--a").threads == 2
    assert side_spec(["--compile"], [], "--no-compile", "--a").compile is False
    assert side_spec([], ["python"], "-- old.py --json", "--a").command[1:] == ("old.py", "--json")


def test_two_programs_are_compared_as_fresh_processes():
    done = cli("compare", "--a", "-- 100", "--b", "-- 90", *PATTERN, "--json", "--", *PRINTS)
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["pairs"]) == (1, "fail", INTERIM_ANALYSES[0])
    assert found["ratio"] == pytest.approx({"value": 0.9, "low": 0.9, "high": 0.9})
    stored = list(Store().results(pytest.fail))
    assert list(map(belongs_in_history, stored)) == [False] * 2 * INTERIM_ANALYSES[0]


@pytest.mark.parametrize(
    ("b", "status", "text"),
    [
        ("-- 90", 4, "The time budget ran out"),
        ("-- crash", 3, "B: Run"),
        ("--repeats 2", 2, "sweep"),
    ],
)
def test_other_ends_of_a_comparison(b, status, text):
    done = cli("compare", "--a", "-- 100", "--b", b, "--budget", "0.01", *PATTERN, "--", *PRINTS)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_a_fleet_s_slow_gpu_is_named(make, tmp_path):
    for host, uuid, rate in (("h1", "0", 1000), ("h1", "1", 800), ("h2", "2", 1010)):
        make(rate, machine={"hostname": host, "gpu": {"name": "A10G", "uuid": f"GPU-{uuid}"}})
    for rate in (3000, 3020, 2990):
        make(rate, machine={"hostname": f"h{rate}", "gpu": {"name": "H100"}})
    done = cli("compare", "--fleet", "model=resnet50", "--markdown", file := tmp_path / "out.md")
    assert (done.returncode, "h1 GPU-1: worse" in file.read_text()) == (1, True)
    assert "Outliers: h1 GPU-1." in done.stdout


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ((1000, 1000, 975), "pass"),
        ((700, 850, 1000, 1150, 1300), "pass"),
        ((1000, 1005, 995, 1002, 900, 905), "fail"),
        ((1000, 500), "inconclusive"),
    ],
)
def test_a_fleet_is_judged_by_its_own_spread(make, rates, verdict):
    runs = [make(rate, host=f"h{index}") for index, rate in enumerate(rates)]
    assert fleet_verdict(compare_fleet(runs, Question())) == verdict
    assert fleet_verdict(compare_fleet([*runs, make(1, status="failed")], Question())) == "error"
