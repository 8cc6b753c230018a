import contextlib
import dataclasses
import gc
import json
import math
import random
import shutil

import pytest
from faults.mutation import mutated, reshaped

from trainmark.cli import check, report, results
from trainmark.core.errors import UsageError
from trainmark.gates.baselines import load_baseline, save_baseline
from trainmark.store import new_id, read_result


@pytest.fixture
def run(good_store, store):
    (folder,) = shutil.copytree(good_store, store, ignore=shutil.ignore_patterns(".*")).iterdir()
    yield folder
    gc.enable()  # `check` turns it off


def edit(folder, change):
    document = json.loads((folder / "result.json").read_text())
    change(document)
    (folder / "result.json").write_text(json.dumps(document))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_figure_that_is_not_finite_passes_no_gate(run, gates, value):
    edit(run, lambda r: r["metrics"]["throughput"].update(value=value, low=value, high=value))
    assert read_result(run).value("throughput") is None
    assert check.command(gates=gates) == 3


def test_a_baseline_holds_no_figure_that_is_not_finite(run, tmp_path):
    document = save_baseline(tmp_path / "base.json", [read_result(run)])
    document["runs"][0]["metrics"]["throughput"]["value"] = math.nan
    (tmp_path / "base.json").write_text(json.dumps(document))
    assert load_baseline(tmp_path / "base.json")[0].value("throughput") is None


def test_no_gate_passes_while_a_run_of_the_latest_command_is_unreadable(run, gates, capsys):
    later = shutil.copytree(run, run.with_name(new_id()))
    edit(later, lambda result: result.update(id=later.name))
    assert check.command(gates=gates) == 0
    (run / "result.json").write_text("")
    assert check.command(gates=gates) == 3
    assert f"{run.name}, cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(run, gates, tmp_path, capsys, encoding):
    result = read_result(run)
    repeats = [result.repeats[0] | {"throughput": result.value("throughput") + n} for n in range(5)]
    save_baseline(tmp_path / "base.json", [dataclasses.replace(result, repeats=repeats)])
    results.export_runs(output=tmp_path / "runs.json")
    gates.write_text(f"{gates.read_text()}- baseline: base.json\n")

    def outcomes():
        statuses = [
            check.command(name, gates=gates) for name in (run.name, f"{tmp_path}/runs.json")
        ]
        return statuses, capsys.readouterr().out

    clean = outcomes()
    assert 3 not in clean[0]
    for file in (gates, run / "result.json", *tmp_path.glob("*.json")):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert outcomes() == clean


def test_any_damage_gives_an_answer_or_a_message(run, gates, tmp_path):
    rng, good = random.Random(0), (run / "result.json").read_bytes()
    save_baseline(tmp_path / "base.json", [read_result(run)])
    gates.write_text(f"{gates.read_text()}- baseline: base.json\n- baseline: history\n")
    document = json.loads(good)
    found_before = [{"machine": {"gpu": "x"}}, {"spec": {"host": 1}}, {"spec": {"command": []}}]
    damaged = [document | change for change in [*found_before, {"started": "x"}]]
    damaged += [reshaped(document, rng) for _ in range(25)]
    commands = [
        results.list_runs,
        results.show,
        lambda: results.export_runs(format="csv"),
        lambda: results.export_runs(format="perfkit"),
        lambda: report.command(format="markdown"),
        lambda: check.command(gates=gates),
    ]
    answers = 0
    for content in [
        *(json.dumps(d).encode() for d in damaged),
        *map(mutated, [good] * 9, [rng] * 9),
    ]:
        (run / "result.json").write_bytes(content)
        for command in commands:
            with contextlib.suppress(UsageError):
                command()
                answers += 1
    assert answers > 100


def test_damaged_events_cost_only_the_curves(run, tmp_path, capsys):
    file, rng = run / "events.jsonl", random.Random(0)
    events = list(map(json.loads, file.read_text().splitlines()))
    for _ in range(4):
        for _ in range(10):
            events = reshaped(events, rng)
        file.write_text("".join(f"{json.dumps(event)}\n" for event in events))
        report.command(output=tmp_path / "page.html")
        assert "with 1 run" in capsys.readouterr().out
