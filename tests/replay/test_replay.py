"""Recorded events through `finalize`, the store, gates and reports."""

import json

import pytest
from replay.recordings import (
    CURRENT,
    add_to_store,
    check,
    command,
    folders_by_case,
    lost,
    steady,
    stored_json,
    without_wording,
)

from trainmark.core.events import Block, Done, Failure, encode, of_type
from trainmark.results.finalize import finalize
from trainmark.store import Store, read_events, read_result

FOLDERS = folders_by_case(CURRENT)
each_case = pytest.mark.parametrize("case", FOLDERS)


def events_of(case):
    return read_events(FOLDERS[case])


@each_case
def test_the_events_alone_give_the_stored_result(case):
    stored, rebuilt = stored_json(FOLDERS[case]), finalize(events_of(case)).to_dict()
    assert lost(without_wording(stored), without_wording(rebuilt), tolerance=1e-9) == []


def test_the_rate_is_the_timed_work_over_its_time():
    result = finalize(steady(events_of("repeats"), [0.01, 0.03]))
    assert (result.value("steps"), result.value("samples")) == (24, 96)
    assert [each.throughput for each in result.repeats] == pytest.approx([400, 400 / 3])
    assert result.value("throughput") == pytest.approx(200)
    assert result.metrics["throughput"].interval == "between_runs"
    assert result.value("cost_per_million_samples") == pytest.approx(3 / 3600 * 1e6 / 200)
    assert finalize(steady(events_of("ranks"), [0.01])).value("throughput") == pytest.approx(800)


@each_case
def test_a_run_that_is_cut_short_anywhere_is_never_ok(case):
    events = events_of(case)
    end = next(at for at, each in enumerate(events) if isinstance(each, Done | Failure))
    assert {finalize(events[:cut]).status for cut in range(1, end + 1)} == {"incomplete"}


def test_a_failed_run_keeps_its_cause_and_its_steps():
    events = events_of("failed")
    result = finalize(events)
    assert (result.status, result.error) == ("failed", "AssertionError: broken on purpose")
    steps = result.value("warmup_steps") + result.value("steps")
    assert steps == sum(block.steps for block in of_type(Block, events))


@each_case
def test_the_store_returns_what_it_was_given(case, store):
    result = add_to_store(events := events_of(case))
    assert read_result(store / result.id).to_dict() == result.to_dict()
    assert list(map(encode, read_events(store / result.id))) == list(map(encode, events))
    (brief,) = Store().results(pytest.fail, brief=True)
    assert (brief.status, brief.value("throughput")) == (result.status, result.value("throughput"))


@pytest.mark.parametrize("baseline", ["history", "baseline.json"])
@pytest.mark.parametrize(
    ("slowdown", "expected"), [(1, (0, ["pass"])), (0.5, (0, ["pass"])), (1.5, (1, ["fail"]))]
)
def test_a_gate_fails_a_slowdown_and_nothing_else(tmp_path, baseline, slowdown, expected):
    def add(number, factor):
        times = [factor * 0.01 * (1 + (number + repeat) % 3 / 1000) for repeat in range(2)]
        return add_to_store(steady(events, times), number).id

    events = events_of("repeats")
    earlier = [add(number, 1) for number in range(6)]
    assert command("baseline", "save", tmp_path / "baseline.json", *earlier).status == 0
    assert check(tmp_path, add(6, slowdown), {"baseline": baseline, "tolerance": "5%"}) == expected


def test_a_failed_run_passes_no_gate(tmp_path):
    status, verdicts = check(tmp_path, add_to_store(events_of("failed")).id, {"min": 1})
    assert (status, set(verdicts)) == (3, {"error"})


def test_every_report_shows_the_runs(tmp_path):
    ids = [add_to_store(events_of(case)).id for case in FOLDERS if case != "ranks"]
    ids.append(add_to_store(steady(events_of("ranks"), [0.01])).id)
    assert all(command("results", "show", each).out for each in ids)
    assert "800 images/s" in command("results", "show", ids[-1]).out
    assert "800" in command("results", "list").out
    assert "800" in command("report", "--format", "markdown").out
    done = json.loads(command("report", "-o", tmp_path / "page.html", "--json").out)
    assert (sorted(done["runs"]), done["problems"]) == (sorted(ids), [])
    page = (tmp_path / "page.html").read_text()
    assert all(each in page for each in ids)
