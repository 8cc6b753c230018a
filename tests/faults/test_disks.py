"""Full and read-only disks."""

import json
import shutil

import numpy as np
import pytest
from support import cli

from trainmark.core.errors import UsageError
from trainmark.data import Pipeline, PipelineOptions, make_dataset, open_dataset
from trainmark.training.checkpoints import CheckpointFolder, Header

TOTAL = "total images/sec: 100"


@pytest.fixture
def store(disk, good_store, monkeypatch):
    monkeypatch.setenv("TRAINMARK_RESULTS", str(disk.path / "store"))
    return shutil.copytree(good_store, disk.path / "store")


def statuses():
    done = cli("results", "list", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return [result["status"] for result in json.loads(done.stdout)]


@pytest.mark.parametrize("cause", ["No space left on device", "Read-only file system"])
def test_commands_that_write_name_the_cause_and_lose_nothing(disk, store, gates, tmp_path, cause):
    (log := tmp_path / "run.log").write_text(f"{TOTAL}\n")
    (output := disk.path / "out.md").write_text("earlier")
    baseline = disk.path / "baseline.json"
    disk.fill() if "space" in cause else disk.make_read_only()
    before = disk.files()

    # Reading goes on, though the verdicts cannot be recorded.
    checked = cli("check", "--gates", gates)
    assert (checked.returncode, cause in checked.stderr) == (0, True)
    assert cli("results", "show").returncode == 0
    assert cli("report", "--format", "markdown").returncode == 0

    for place, command in [
        (output, ["report", "--output", output]),
        (output, ["results", "export", "--output", output]),
        (baseline, ["baseline", "save", baseline]),
        (store, ["import", log]),
        (store, ["run", "--json"]),
    ]:
        done = cli(*command)
        assert (done.returncode, done.stdout) == (2, ""), command
        assert done.stderr.endswith(f" {place}: {cause}.\n")
        assert "Traceback" not in done.stderr
    assert disk.files() == before
    assert statuses() == ["ok"]
    # The older run must not pass for the one that could not be stored.
    assert cli("check", "--gates", gates).returncode == 3


def test_a_disk_that_fills_during_a_run_fails_it_but_spares_the_program(disk, store):
    filler = disk.path / "filler"
    script = f"cat /dev/zero > {filler}; seq 9000; sleep 0.3; rm {filler}; echo {TOTAL}"
    done = cli("watch", "--json", "--", "sh", "-c", script)
    result = json.loads(done.stdout)
    assert (done.returncode, result["exit_status"]) == (3, 0)
    assert result["error"] == f"Cannot store results in {store}: No space left on device."
    assert result["metrics"]["throughput"]["value"] == 100
    assert statuses() == ["ok", "failed"]


def test_a_result_that_cannot_be_stored_is_not_ok(disk, store):
    done = cli("watch", "--json", "--", "sh", "-c", f"cat /dev/zero > {disk.path}/filler; true")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (3, "failed")
    assert f"Cannot store results in {store}: No space left" in done.stderr
    assert "Traceback" not in done.stderr
    assert statuses() == ["ok", "incomplete"]


def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(disk):
    known = {"model": "m", "fingerprint": "f", "optimizer": "sgd", "seed": 0, "batch_size": 1}
    folder, state = CheckpointFolder(disk.path / "saved", Header(**known)), {"w": np.ones(2**16)}
    folder.claim()
    folder.save(Header(**known, step=1), state, keep=1)
    assert folder.files()[0].stat().st_mode == (folder.path / ".lock").stat().st_mode
    disk.fill(spare=2**16)
    before = disk.files()
    with pytest.raises(OSError, match=r"Cannot write a checkpoint to .*saved: .*No space left"):
        folder.save(Header(**known, step=2), state, keep=1)
    assert disk.files() == before


def test_data_that_does_not_fit_leaves_nothing(disk, image_folder, image_records, monkeypatch):
    def fill_meanwhile(what, *_):
        if what.startswith("Building"):
            disk.fill()

    before = disk.files()
    options = PipelineOptions(batch_size=2, image_size=32, training=True, cache=disk.path)
    with pytest.raises(UsageError, match=r"use the cache in .*No space left"):
        Pipeline(open_dataset(image_folder), options, progress=fill_meanwhile)
    with pytest.raises(UsageError, match=r"has 0\.0 MB free"):
        make_dataset(disk.path / "set", format="folder", images=2, validation_images=0, classes=2)
    monkeypatch.setenv("TRAINMARK_CACHE", str(disk.path))
    with pytest.raises(UsageError, match=r"TRAINMARK_CACHE.*No space left"):
        open_dataset(image_records)
    assert disk.files() == before
