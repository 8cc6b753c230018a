"""`trainmark import`."""

import gzip
import json

import pytest
from cyclopts import App

from trainmark import UsageError
from trainmark.cli.results import import_runs as command
from trainmark.store import Store


@pytest.fixture
def run_import(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        _, bound, _ = App(default_command=command).parse_args([*arguments, "--json"])
        return command(*bound.args, **bound.kwargs), json.loads(capsys.readouterr().out)

    return run


def test_a_log_is_stored_once_with_its_bytes(example, run_import, tmp_path, store):
    data = example.text.encode()
    (tmp_path / "a.log").write_bytes(data)
    (tmp_path / "b.log.gz").write_bytes(gzip.compress(data))
    status, (result,) = run_import("a.log")
    assert status == 0
    assert result["metrics"]["throughput"]["value"] == pytest.approx(example.rate)
    assert result["machine"] == {}
    assert run_import("b.log.gz", "a.log") == (0, [result])
    assert [folder.name for folder in store.glob("[0-9]*")] == Store().ids() == [result["id"]]
    assert (store / result["id"] / "imported.log").read_bytes() == data


def test_each_run_is_a_result_and_one_that_is_not_ok_is_exit_3(logs, run_import, tmp_path):
    (tmp_path / "a.log").write_text(logs["time_history"] + logs["nccl_tests"].replace("0 OK", "1"))
    status, (training, reduction) = run_import("a.log")
    assert (status, training["status"], reduction["status"]) == (3, "ok", "invalid")
    assert (training["benchmark"], reduction["benchmark"]) == ("train", "collective")
    assert reduction["spec"]["collective"] is None
    assert training["spec"]["model"] is None


def test_another_pattern_is_another_result(run_import, tmp_path):
    (tmp_path / "a.log").write_text("a=1 b=2\n")
    found = [run_import("a.log", "--pattern", rf"{name}=(\d)")[1][0] for name in "ab"]
    assert [result["metrics"]["throughput"]["value"] for result in found] == [1, 2]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("empty", "Nothing was recognised"), ("absent", "No such file"), ("bad.gz", "Not a gzip")],
)
def test_a_refused_file_stores_nothing(logs, run_import, tmp_path, store, name, cause):
    (tmp_path / "good").write_text(logs["hpcg"])
    (tmp_path / "empty").touch()
    (tmp_path / "bad.gz").write_text("plain")
    with pytest.raises(UsageError, match=cause):
        run_import("good", name)
    assert not list(store.glob("[0-9]*"))
