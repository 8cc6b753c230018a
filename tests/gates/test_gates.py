import dataclasses
import json
import re
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from support import cli

from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Metric
from trainmark.gates.baselines import load_baseline, save_baseline
from trainmark.gates.files import GATES_SCHEMA, load_gates
from trainmark.gates.history import chosen_runs
from trainmark.store import Store, read_verdicts

STEADY = (1000, 1004, 996, 1002, 998)
SUITE = {"name": "nightly", "key": "k"}
TABLE = 'min: {"<2.4": 1, ">=2.4,<2.10": 2, ">=2.10,<3": 3}'


@pytest.mark.parametrize(
    ("version", "limit"),
    [
        *[("2.3.1", 1), ("2.4.0rc1", 2), ("2.4.0.dev20240101+cu121", 2), ("2.9.1+cpu", 2)],
        *[("2.10.0", 3), ("2.10.0a0+git12ab", 3), ("3.0.0rc0", None), ("main", None), (None, None)],
    ],
)
def test_the_version_that_ran_chooses_the_limit(make, check, version, limit):
    (found,) = check(make(10, version=version), TABLE).judgements
    assert (found.limit, found.verdict) == (limit, "pass" if limit else "error")


@pytest.mark.parametrize(
    ("gate", "verdict"),
    [
        *[("min: 990", "pass"), ("min: 1000", "inconclusive"), ("min: 1011", "fail")],
        *[("max: 1010", "pass"), ("max: 1000", "inconclusive"), ("max: 989", "fail")],
        ("min: 0", "pass"),
    ],
)
def test_an_interval_is_held_against_the_limit(make, check, gate, verdict):
    assert check(make(1000, within=(990, 1010)), gate).verdict == verdict
    assert check(make(*STEADY), gate).verdict == verdict


def test_what_was_not_checked_never_passes(make, check):
    run = make(1000)
    nothing = check(run, "min: 1", "where: {framework: pytorch}, min: 1")
    assert nothing.verdict == "error"
    assert "framework=torch" in nothing.judgements[-1].reason
    assert check(run, "where: {device: gpu}, min: 1, optional: yes").verdict == "error"
    assert check(run, "metric: loss, max: 1").verdict == "error"
    assert check(make(1000, status="invalid"), "min: 1").verdict == "error"
    never_started = make(1, device="auto", status="failed")
    assert check([run, never_started], "where: {device: cpu}, min: 1").verdict == "error"


def test_where_matches_spec_labels_machine_and_software(make, check):
    runs = [make(1000, label={"team": "a"}), make(1, label={"team": "b"})]
    where = "team: [a, c], cpu_model: xeon, framework_version: '>=2.4,<2.10', data: null"
    outcome = check(runs, f"where: {{{where}, Model: ResNet50}}, min: 10")
    assert (outcome.verdict, outcome.unchecked) == ("pass", [runs[1].id])


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ('min: {"<=2.0": 1, ">=2.0": 2}', "overlap"),
        ('min: {"==2.*": 1, ">2.9,<2.10": 2}', "overlap"),
        ('min: {"!=2.*": 1, ">=2.5": 2}', "overlap"),
        ('min: {"<1": 1, "<2": 2}', "overlap"),
        ('min: {"2.4": 1}', "not a range"),
        ("min: '7,000'", "Expected a number"),
        ("metric: loss", "needs min, max or baseline"),
        ("min: 1, tolerance: 3%", "no effect"),
        ("baseline: history, tolerance: 3", "percentage"),
        ("baseline: history, tolerence: 3%", "Did you mean tolerance"),
        ("baseline: history, may_differ: cpu", "Unknown option or hardware"),
        ("baseline: history, since: 01/02/2026", "Expected a date"),
        ("baseline: history, better: up", "Unknown value 'up'"),
        ("baseline: missing.json", "missing.json"),
        ("baseline: gates.yaml", "as a baseline"),
    ],
)
def test_a_bad_gate_is_refused_with_its_line(gate_file, gate, message):
    with pytest.raises(UsageError, match=f"line 3: .*{message}"):
        load_gates(gate_file("min: 1", gate))


def test_a_suite_file_saved_on_windows_holds_gates(tmp_path):
    text = "name: x\nruns: [{model: a}]\ngates:\n  - baseline: History\n    tolerance: 5 %\n"
    (tmp_path / "suite.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (gate,) = load_gates(tmp_path / "suite.yaml")
    assert (gate.rule.runs, gate.rule.tolerance) == (None, 0.05)
    jsonschema.validate(yaml.safe_load(text)["gates"], GATES_SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate([{"metric": "loss"}], GATES_SCHEMA)


@pytest.fixture
def baseline(tmp_path):
    def baseline(*runs):
        save_baseline(tmp_path / "base.json", runs, replace=True)
        return "baseline: base.json, tolerance: 3%"

    return baseline


def test_a_baseline_gate_uses_the_spread_between_processes(make, check, baseline):
    gate = baseline(make(*STEADY))
    assert [check(make(rate), gate).verdict for rate in (1000, 970, 900)] == [
        *("pass", "inconclusive", "fail")
    ]
    assert check(make(900), gate.replace("3%", "15%")).verdict == "pass"
    sure_of_itself = make(900, within=(899, 901))
    assert check(sure_of_itself, baseline(make(800, 1000, 1200, 950))).verdict == "inconclusive"
    assert check(make(*STEADY), baseline(make(10, 10))).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("metric", "value", "reason"),
    [
        ("throughput", 1173, "17.3% faster than the baseline (5 repeats)."),
        ("throughput", 995, "0.5% slower than the baseline (5 repeats), within the 3% tolerance."),
        ("throughput", 900, "10.0% slower than the baseline (5 repeats), beyond the 3% tolerance."),
        ("wall_time", 500, "50.0% lower than the baseline (5 repeats)."),
        ("wall_time", 1100, "10.0% higher than the baseline (5 repeats), beyond the 3% tolerance."),
    ],
)
def test_a_reason_gives_the_change_and_its_direction(make, check, baseline, metric, value, reason):
    gate = baseline(make(*STEADY, metric=metric)) + f", metric: {metric}"
    assert check(make(value, metric=metric), gate).judgements[0].reason == reason


def test_less_is_better_for_times(make, check, baseline):
    gate = baseline(make(*STEADY, metric="wall_time")) + ", metric: wall_time"
    verdicts = [check(make(time, metric="wall_time"), gate).verdict for time in (500, 1100)]
    assert verdicts == ["pass", "fail"]


def test_a_baseline_needs_the_same_work_and_hardware(make, check, baseline):
    gate = baseline(make(*STEADY, machine={"gpu": {"name": "A10G", "uuid": "1"}}))
    elsewhere = {"hostname": "two", "gpu": {"name": "A10G", "uuid": "2"}}
    (upgraded,) = check(make(1000, machine=elsewhere, version="2.5.0", steps=5), gate).judgements
    assert upgraded.verdict == "pass"
    assert "framework_version: 2.4.0 → 2.5.0" in upgraded.reason
    for name, change in {
        "batch_size": {"batch_size": 7},
        "devices": {"devices": 2},
        "framework": {"framework": "jax"},
        "gpu": {"machine": {"gpu": {"name": "H100"}}},
    }.items():
        run = make(1000, **{"machine": elsewhere} | change)
        (found,) = check(run, gate).judgements
        assert found.verdict == "error"
        assert f"differs in {name}" in found.reason
        assert check(run, f"{gate}, may_differ: {name}").verdict == "pass"


def test_a_baseline_of_several_setups_offers_the_run_s_own(make, check, baseline):
    gate = baseline(make(*STEADY, threads=8), make(200, 200.1, 199.9, threads=1))
    verdicts = [check(make(200, threads=count), gate).verdict for count in (1, 8, 4)]
    assert verdicts == ["pass", "fail", "error"]


def test_saving_a_baseline_loses_nothing(make, tmp_path):
    file, run = tmp_path / "base.json", make(*STEADY)
    done = cli("baseline", "save", file, "--note", "torch 2.4", "--json")
    assert json.loads(done.stdout)["note"] == "torch 2.4"
    assert load_baseline(file) == (run,)
    with pytest.raises(UsageError, match="--replace"):
        save_baseline(file, [make(1)])
    with pytest.raises(RunError):
        save_baseline(file, [make(1, status="timeout")], replace=True)
    (other := tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UsageError):
        save_baseline(other, [run], replace=True)
    assert (load_baseline(file), other.read_text()) == ((run,), "mine")


def test_many_gates_ask_more_of_each_failure(make, check):
    doubtful = make(*STEADY, batch_size=1)
    others = [make(*STEADY, batch_size=2) for _ in range(39)]
    gates = "where: {batch_size: 1}, min: 1007", "where: {batch_size: 2}, min: 1"
    assert check(doubtful, gates[0]).verdict == "fail"
    assert check([doubtful, *others], *gates).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("limit", "verdict", "asked"), [(985, "pass", [4]), (1000, "inconclusive", [4, 5, 10])]
)
def test_further_repeats_are_planned_and_pooled_again_later(make, check, limit, verdict, asked):
    calls, same = [], {"suite": SUITE, "invocation": "tonight"}

    def again(result, repeats):
        calls.append(repeats)
        return make(*(STEADY * 2)[:repeats], **same)

    outcome = check(make(1000, within=(980, 1020), **same), f"min: {limit}", again=again)
    assert (outcome.verdict, calls) == (verdict, asked)
    assert outcome.judgements[0].processes == 1 + sum(asked)
    assert check(list(Store().results(pytest.fail)), f"min: {limit}") == outcome


def test_repeats_are_not_spent_where_they_cannot_help(make, check):
    outcome = check(make(1000), "baseline: history", again=lambda *_: pytest.fail("repeated"))
    assert outcome.verdict == "inconclusive"


def test_repeats_cannot_make_up_for_a_small_baseline(make, check, baseline):
    gate, run = baseline(make(850, 1000, 1150)), make(*STEADY * 4)
    assert check(run, gate, again=lambda *_: pytest.fail("repeated")).verdict == "inconclusive"


def test_further_repeats_of_other_work_are_not_pooled(make, check):
    outcome = check(make(990, 1010), "min: 1000", again=lambda *_: make(*[1200] * 9, batch_size=8))
    assert outcome.verdict == "error"
    assert "batch_size" in outcome.judgements[0].reason


@pytest.mark.parametrize("change", [{"steps": 10}, {"trace": "t.json"}])
def test_a_total_is_held_only_against_runs_as_long(make, check, baseline, change):
    usual = {"metric": "wall_time", "steps": 100}
    saved = baseline(*(make(time, **usual) for time in STEADY * 2)) + ", metric: wall_time"
    run = make(100, **usual | change)
    assert check(run, saved).verdict == "error"
    assert check(run, "baseline: history, metric: wall_time").verdict == "inconclusive"
    assert check(run, f"{saved}, may_differ: [steps, trace]").verdict == "pass"


def test_a_multiple_of_the_rate_shares_its_spread(make, check):
    run = make(*STEADY)
    bus = Metric(2 * run.value("throughput"), "GB/s", "higher", interval="between_runs")
    run = dataclasses.replace(run, metrics=run.metrics | {"bus": bus})
    assert check(run, "metric: bus, min: 1999").verdict == "inconclusive"


def test_a_store_without_a_command_log_gives_its_newest_invocation(make):
    earlier, tonight = "20251230-000000-000000000", "20251231-000000-000000000"
    make(1, invocation=earlier, id="20251230-000001-000000000")
    first = make(1, invocation=tonight, id="20251231-000001-000000000", status="failed")
    last = make(1, invocation=tonight)
    assert chosen_runs(Store(), [], pytest.fail) == [first, last]
    make(1, invocation=earlier, id="20251231-000002-000000000")
    with pytest.raises(RunError, match="overlapped"):
        chosen_runs(Store(), [], pytest.fail)


def test_check_s_outputs_and_exit_statuses(make, gate_file, store, tmp_path):
    passing, failing = make(2000), make(500)
    gates = gate_file('name: "<b>a|b\\e[31m & c", min: 1000')
    files = ["--junit", tmp_path / "out/j.xml", "--markdown", tmp_path / "m.md"]
    done = cli("check", "--gates", gates, "--json", *files)
    assert done.returncode == 1
    assert [each["runs"] for each in json.loads(done.stdout)["gates"]] == [[failing.id]]
    assert read_verdicts(store / failing.id)[0].verdict == "fail"
    suite = ElementTree.parse(files[1]).find("testsuite")
    assert (suite.get("failures"), suite.find("testcase/failure").get("type")) == ("1", "fail")
    row = files[3].read_text().splitlines()[-1]
    assert len(re.findall(r"(?<!\\)\|", row)) == 7
    assert r"\<b\>" in row

    done = cli("check", "--gates", gates, passing.id)
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)

    assert cli("run", "--model", "nope").returncode == 2
    assert cli("check", "--gates", gates, *files).returncode == 3
    assert "ended in an error" in ElementTree.parse(files[1]).find(".//error").get("message")

    assert cli("check", "--gates", gate_file("min: much"), *files).returncode == 2
    assert "Expected a number" in ElementTree.parse(files[1]).find(".//error").get("message")
