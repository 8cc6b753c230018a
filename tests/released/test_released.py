"""What the first release, a2caf19, wrote still opens whole. Never record these files again."""

import csv
import dataclasses
import io
import json
import shutil

import pytest
from replay.record import FILES
from replay.recordings import (
    CURRENT,
    RELEASED,
    add_to_store,
    check,
    command,
    events_of_released,
    folders_by_case,
    lost,
    steady,
    stored_json,
    without_wording,
)
from support import run_ok

import trainmark
from trainmark.core.events import Facts, Price, encode
from trainmark.core.result import Machine, Software
from trainmark.data import make_dataset
from trainmark.gates.baselines import load_baseline
from trainmark.results.finalize import finalize
from trainmark.store import read_events, read_result, read_verdicts

FOLDERS = folders_by_case(RELEASED)
BASELINE, CHECKPOINTS = RELEASED.with_name("baseline.json"), RELEASED.with_name("checkpoints")
WITH_EVENTS = [case for case in FOLDERS if case != "perfkit"]


@pytest.fixture
def released(store):
    """A copy, since `check` writes to it."""
    return shutil.copytree(RELEASED, store)


def test_the_documented_python_names_exist():
    functions = ("run", "load", "to_pandas", "monitor")
    classes = ("Monitor", "Channel", "Metric", "Result", "UsageError", "BenchmarkUtil")
    assert all(callable(getattr(trainmark, name)) for name in (*functions, *classes))


def test_every_kind_of_run_is_here():
    assert set(FOLDERS) == {
        *("repeats", "evaluation", "ranks", "hardware", "failed"),
        *("watch", "monitor", "log", "perfkit", "suite"),
    }


@pytest.mark.parametrize("case", FOLDERS)
def test_a_result_opens_whole(case):
    assert lost(stored_json(FOLDERS[case]), read_result(FOLDERS[case]).to_dict()) == []


@pytest.mark.parametrize("case", WITH_EVENTS)
def test_every_event_opens_whole(case):
    """A key whose value is null may be left out."""
    lines = (FOLDERS[case] / "events.jsonl").read_text().splitlines()
    for line, event in zip(lines, read_events(FOLDERS[case]), strict=True):
        stored = {key: value for key, value in json.loads(line).items() if value is not None}
        assert lost(stored, json.loads(encode(event)), event.kind) == []


@pytest.mark.parametrize("case", WITH_EVENTS)
def test_its_events_give_the_same_figures_today(case):
    stored, result = read_result(FOLDERS[case]), finalize(rerun(case))
    assert (result.status, result.error) == (stored.status, stored.error)
    assert result.metrics.keys() == stored.metrics.keys()
    old, new = stored.to_dict(), result.to_dict()
    figures = {key: old[key] for key in ("metrics", "repeats", "ranks", "evaluations", "phases")}
    assert (
        lost(
            without_wording(figures | {"monitors": old["monitors"]}),
            without_wording(new),
            tolerance=1e-9,
        )
        == []
    )
    assert lost(stored.diagnosis.time, result.diagnosis.time, tolerance=1e-9) == []
    assert [d.kind for d in result.diagnosis.doubts] == [d.kind for d in stored.diagnosis.doubts]
    assert (result.spec, result.machine) == (stored.spec, stored.machine)


def rerun(case):
    """With the events that today's runner adds."""
    events = events_of_released(FOLDERS[case])
    price = events[0].requested.get("price_per_hour")
    return [*events, Price(price)] if price else events


def test_results_are_listed_shown_and_exported(released):
    stored = {folder.name: stored_json(folder) for folder in FOLDERS.values()}
    listed = command("results", "list", "--json")
    assert ({each["id"] for each in json.loads(listed.out)}, listed.err) == (stored.keys(), "")
    assert command("results", "list").err == ""
    for name, result in stored.items():
        assert lost(result, json.loads(command("results", "show", name, "--json").out)) == []
        shown = command("results", "show", name)
        assert (name in shown.out, shown.err) == (True, "")
    exported = json.loads(command("results", "export", *stored, "--format", "json").out)
    assert lost(stored, {each["id"]: each for each in exported}) == []
    rows = csv.DictReader(io.StringIO(command("results", "export", *stored, "--format", "csv").out))
    assert {row["id"] for row in rows} == stored.keys()
    perfkit = command("results", "export", FOLDERS["perfkit"].name, "--format", "perfkit").out
    assert 212.5 in [json.loads(line)["value"] for line in perfkit.splitlines()]


@pytest.mark.parametrize("file", ["page.html", "summary.md"])
def test_a_report_covers_every_run(released, tmp_path, file):
    done = json.loads(command("report", "-o", tmp_path / file, "--json").out)
    assert (len(done["runs"]), done["problems"]) == (len(FOLDERS), [])


def test_verdicts_open_whole():
    stored = json.loads((FOLDERS["suite"] / "verdicts.json").read_text())
    assert [each["verdict"] for each in stored] == ["pass"]
    assert read_verdicts(FOLDERS["suite"]) == stored


def test_the_baseline_opens_whole():
    runs = [run.to_dict() for run in load_baseline(BASELINE)]
    assert lost(json.loads(BASELINE.read_text())["runs"], runs) == []


@pytest.mark.parametrize("baseline", [str(BASELINE), "history"], ids=["file", "history"])
@pytest.mark.parametrize(("slowdown", "expected"), [(1e-3, "pass"), (1e3, "fail")])
def test_a_run_of_today_is_judged_against_released_ones(
    released, tmp_path, baseline, slowdown, expected
):
    """The changes are so large because the baseline has only three noisy processes."""
    old = stored_json(FOLDERS["repeats"])
    for number in range(5):
        name = f"20200101-000000-{number:09x}"
        (released / name).mkdir()
        copy = old | {"id": name, "invocation": name}
        (released / name / "result.json").write_text(json.dumps(copy))
    step = slowdown * old["metrics"]["step_time_mean"]["value"]
    today = read_events(folders_by_case(CURRENT)["repeats"])
    # As if on the release's machine, wherever today's events were recorded.
    today.append(Facts(machine=Machine.of(old["machine"]), software=Software.of(old["software"])))
    new = add_to_store(steady(today, [step, step * 1.001]), 0)
    assert check(tmp_path, new.id, {"baseline": baseline})[1] == [expected]


@pytest.mark.framework
def test_a_built_in_models_checkpoint_scores_the_same_and_resumes(tmp_path):
    saved = shutil.copytree(CHECKPOINTS / "built_in", tmp_path / "saved")
    make_dataset(tmp_path / "images", format="folder", images=8, validation_images=4, classes=2)
    options = {"model": "trivial", "data": tmp_path / "images", "image_size": 8, "batch_size": 4}
    before = read_result(FOLDERS["evaluation"]).evaluations[-1]
    (scored,) = run_ok(**options, checkpoint_dir=saved, eval=True).evaluations
    assert (scored.step, scored.examples, scored.top_1) == (before.step, 4, before.top_1)
    options |= {"optimizer": "sgd", "warmup": 1, "steps": 2, "eval_every": 100}
    assert run_ok(**options, checkpoint_dir=saved).evaluations[-1].step == before.step + 3


@pytest.mark.framework
def test_a_users_checkpoint_resumes_with_its_weights_and_adams_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(FILES["model.py"])
    saved = shutil.copytree(CHECKPOINTS / "own_model", tmp_path / "saved")
    options = {"model": "model.py:build", "optimizer": "adam", "warmup": 1}
    resumed = run_ok(**options, steps=3, checkpoint_dir=saved)
    unbroken = run_ok(**options, steps=7)
    assert resumed.value("loss") == pytest.approx(unbroken.value("loss"), rel=1e-6)
    assert resumed.value("loss") < read_result(FOLDERS["suite"]).value("loss")


@pytest.mark.parametrize("case", FOLDERS)
def test_asdict_loses_no_key(case):
    result = read_result(FOLDERS[case])
    assert json.loads(json.dumps(dataclasses.asdict(result))) == result.to_dict()
