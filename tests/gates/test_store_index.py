"""Whatever happens to the store or its index, the answer is that of the folders."""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainmark.report.tables import format_run_list, format_stored_runs
from trainmark.store import Store
from trainmark.store.index import FOLDER, MAX_FILES, Index
from trainmark.store.selection import select_runs


def settle():
    time.sleep(0.06)  # a Result that has only just changed is not indexed


def query(name="rates"):
    """The rates, and how many Results were read for them."""
    read = []
    index = Index(Store(), name, lambda run: read.append(1) or run.value("throughput"), pytest.fail)
    found = [json.loads(summary) for _, summary in index.summaries(index.names)]
    index.save()
    return found, len(read)


@pytest.fixture
def index_file(make, store):
    make(111), make(222), settle()
    assert [query(), query()] == [([111, 222], 2), ([111, 222], 0)]
    (file,) = (store / FOLDER).glob("*.sqlite")
    return file


def test_any_change_to_the_folders_is_seen(make, store, tmp_path):
    rng, runs = random.Random(0), [make(100 + each) for each in range(8)]
    for step in range(16):
        folder = store / rng.choice(Store().ids())
        file, other = folder / "result.json", make(200 + step)
        if step % 4 == 0:
            shutil.rmtree(folder)
        elif step % 4 == 1:  # replaced, under the same name
            shutil.rmtree(folder)
            (store / other.id).rename(folder)
        elif step % 4 == 2:  # edited in place, keeping its size and time
            before = file.stat()
            file.write_text(file.read_text().replace('"value": ', '"value":1', 1))
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        else:
            shutil.copytree(folder, store / f"{runs[0].id}{step:x}")
        settle()
        assert query()[0] == [run.value("throughput") for run in Store().results(pytest.fail)]
    assert query()[1] == 0


def newer(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript("PRAGMA user_version = 99; UPDATE runs SET summary = 0")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: file.write_bytes(file.read_bytes().replace(b"222", b"999")),
        newer,
    ],
)
def test_an_index_that_cannot_be_used_is_rebuilt(index_file, damage):
    damage(index_file)
    assert [query(), query()] == [([111, 222], 2), ([111, 222], 0)]


def test_a_lock_stops_nobody(index_file, make):
    with contextlib.closing(sqlite3.connect(index_file)) as database:
        database.execute("BEGIN EXCLUSIVE")
        make(333), settle()
        assert [query(), query()] == [([111, 222, 333], 1), ([111, 222, 333], 0)]


def test_a_store_that_cannot_hold_one_is_indexed_in_the_cache(make, store):
    make(1), settle()
    (store / FOLDER).touch()  # permissions would not stop root
    assert [query(), query()] == [([1], 1), ([1], 0)]


def test_unfinished_and_unreadable_runs_are_read_every_time(make, store):
    make(1, status="incomplete"), settle()
    assert [query(), query()] == [([1], 1), ([1], 1)]
    (store / make(2).id / "result.json").write_text("{")
    warnings = []
    for _ in range(2):
        settle(), format_stored_runs(Store(), None, warnings.append)
    assert len(warnings) == 2


def test_writers_at_once_leave_a_whole_index(index_file, make):
    make(333), settle()
    with ThreadPoolExecutor(6) as pool:
        assert all(found == [111, 222, 333] for found, _ in pool.map(query, ["rates"] * 12))
    assert query()[1] == 0
    for number in range(MAX_FILES + 2):
        query(str(number))
    assert len(list(index_file.parent.glob("*.sqlite*"))) == MAX_FILES


def test_lists_filters_and_gates_answer_the_same_from_it(make, check):
    runs = [make(1000 + at, label={"team": "ab"[at % 2], "x": "é\n\udc80"}) for at in range(8)]
    make(1, batch_size=3, label={"team": "c"})
    run = make(900)
    settle()
    for _ in range(2):
        stored = list(Store().results(pytest.fail))
        assert format_stored_runs(Store(), None, pytest.fail) == format_run_list(stored)
        assert [each.result for each in select_runs(Store(), ["team=A"], pytest.fail)] == runs[::2]
        assert "than 8 earlier runs" in check(run, "baseline: history").judgements[0].reason
