"""`trainmark results export`, and reading it back."""

import csv
import io
import json
import random

import pytest

from trainmark import UsageError
from trainmark.interop import tables
from trainmark.store import Store

FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1"]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def results_in(folder):
    return list(Store(folder).results(pytest.fail))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_back_equal_and_only_once(stored, run, tmp_path, encoding):
    ours = [stored(labels={"odd": "é \udcff"}), stored(status="failed", error="It broke.")]
    (tmp_path / "all.json").write_text(run("results", "export").out, encoding)
    for _ in range(2):
        done = run("import", "all.json", "all.json", "--results", "other", "--json")
        assert (done.status, json.loads(done.out)) == (3, [each.to_dict() for each in ours])
        assert results_in("other") == ours
    assert "2 runs are already stored" in done.err


def test_a_stored_run_is_never_overwritten(stored, run, tmp_path, store):
    result = stored()
    (tmp_path / "one.json").write_text(json.dumps(result.to_dict() | {"notes": ["edited"]}))
    assert "differs" in run("import", "one.json").err
    assert results_in(store) == [result]


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".", "20270101-000000-000000000/../../x"])
def test_an_id_cannot_name_a_path(stored, run, tmp_path, name):
    good = stored().to_dict()
    (tmp_path / "bad.json").write_text(json.dumps([good, good | {"id": name}]))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=r"bad\.json: .* is not a run's id"):
        run("import", "bad.json", "--results", "other")
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "other", tmp_path / "other/.gitignore"}


def test_a_cut_export_is_refused_by_its_name(stored, run, tmp_path):
    stored()
    (tmp_path / "cut.json").write_text(run("results", "export").out[:-20])
    with pytest.raises(UsageError, match=r"Cannot read cut\.json"):
        run("import", "cut.json")


def test_csv_has_a_row_for_each_chosen_run(stored, run, tmp_path):
    stored(options={"model": "lenet"})
    figures = {"throughput": (None, "images/s"), "loss": (-0.5, "nats")}
    chosen = [stored(), stored(metrics=figures, status="invalid")]
    assert run("results", "export", "model=resnet50", "--output", "runs.CSV").status == 0
    good, bad = rows_of((tmp_path / "runs.CSV").read_text())
    assert [good["id"], bad["id"]] == [each.id for each in chosen]
    assert float(good["throughput"]) == chosen[0].value("throughput")
    assert (good["throughput.low"], good["machine.gpu.name"]) == ("1200.0", "Tesla V100-SXM2")
    assert (bad["status"], bad["throughput"], bad["metrics.loss"]) == ("invalid", "", "-0.5")


@pytest.mark.parametrize("form", ["csv", "perfkit-csv"])
def test_text_never_becomes_a_formula(stored, run, form):
    rng = random.Random(0)
    texts = FORMULAS + ["".join(rng.choices('=+-@a",\n\r \t\0', k=4)) for _ in range(200)]
    stored(labels={text: text for text in texts})
    header, row = csv.reader(
        io.StringIO(run("results", "export", "--format", form).out, newline="")
    )
    assert len(header) == len(row)
    assert not [cell for cell in header + row if cell.lstrip().startswith(tuple("=+-@"))]
    assert {f"'{text}" for text in FORMULAS} <= set(row)


def test_a_refused_export_leaves_the_old_file(stored, run, tmp_path, monkeypatch):
    stored()
    (tmp_path / "runs.csv").write_text("old")
    monkeypatch.setattr(tables, "MAX_COLUMNS", 20)
    with pytest.raises(UsageError, match="over 20 columns"):
        run("results", "export", "--output", "runs.csv")
    assert (tmp_path / "runs.csv").read_text() == "old"
    with pytest.raises(UsageError, match="Cannot write absent/x"):
        run("results", "export", "--output", "absent/x")


def test_an_unreadable_run_is_named_and_the_rest_are_exported(stored, run, store):
    broken, whole = stored(), stored()
    (store / broken.id / "result.json").write_text("{")
    done = run("results", "export", "--json")
    assert (done.status, json.loads(done.out)) == (3, [whole.to_dict()])
    assert broken.id in done.err
