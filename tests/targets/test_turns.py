"""Real processes that take turns. `input` needs no framework, so its workers start soon."""

import contextlib
import os
import signal
import threading
import time
from functools import partial

import psutil
import pytest
from support import events_of, module_with, wait_until

from trainmark.agent.request import TurnOrder
from trainmark.agent.turns import all_sides_fit
from trainmark.compare.comparison import Question
from trainmark.compare.pairs import compare_setups
from trainmark.core.errors import UsageError
from trainmark.core.events import Block, Paused, TurnStarted, ignore_event
from trainmark.core.heartbeats import Hold
from trainmark.launchers.signals import SIGNALS
from trainmark.runner.turns import run_pair
from trainmark.spec import make_spec
from trainmark.store import Store
from trainmark.tune.trials import Trials

ENDLESS = {"min_time": 600}


@pytest.fixture
def spec(image_folder, tmp_path):
    """A variable marks its workers, wherever they are."""

    def spec(**options):
        common = {"data": image_folder, "image_size": 16, "batch_size": 2, "loader_threads": 1}
        length = {} if "min_time" in options else {"max_time": 0.6}
        return make_spec("input", common | length | {"env": {"PAIR": str(tmp_path)}} | options)

    yield spec
    wait_until(lambda: not workers(tmp_path), 10)


def workers(tmp_path):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-1:] == ["worker"] and process.environ().get("PAIR") == str(
                tmp_path
            ):
                found.append(process)
    return sorted(found, key=lambda process: process.create_time())


def are_stopped(processes):
    return all(each.status() == psutil.STATUS_STOPPED for each in processes)


def at_turn(number, action, kind=TurnStarted):
    """A listener that acts once: as that turn is granted, or at its first event of a kind."""
    turns, has_acted = 0, False

    def listen(event):
        nonlocal turns, has_acted
        turns += isinstance(event, TurnStarted)
        if turns == number and isinstance(event, kind) and not has_acted:
            has_acted = True
            action()

    return listen


def test_waits_use_nothing_and_count_nowhere(spec, tmp_path, store):
    wait, used = 5, []

    def hold_both():
        both = workers(tmp_path)
        wait_until(partial(are_stopped, both))
        before = [sum(each.cpu_times()[:2]) for each in both]
        time.sleep(wait)
        used.extend(
            sum(each.cpu_times()[:2]) - then for each, then in zip(both, before, strict=True)
        )

    side = spec(min_time=1.2, max_time=1.2, stall_timeout=wait - 0.1)
    began = time.monotonic()
    results = run_pair(side, side, Store(), at_turn(3, hold_both))
    took = time.monotonic() - began
    assert used == [0, 0]
    assert [(each.status, each.repeats[0].stop) for each in results] == [("ok", "turns")] * 2
    assert sum(each.value("wall_time") for each in results) < took - wait
    for result in results:
        assert not any("Paused" in note for note in result.notes)
        # Such monitors are read less often than a turn ends.
        assert result.monitors["disk"].channels["read"].mean is not None
        cpu = result.monitors["cpu"].channels["cores"]
        assert cpu.total == pytest.approx(result.value("cpu_time"), 0.2)

    turns = [
        (event["began"], event["group"], result.id)
        for result in results
        for event in events_of(store, result.id)
        if event["event"] == "turn"
    ]
    _, groups, order = zip(*sorted(turns), strict=True)
    assert (len(set(groups)), order[:2]) == (1, tuple(each.id for each in results))


def test_a_host_takes_turns_with_an_image(spec, hosts, engine, tmp_path):
    engine.publish("turns:1")
    sides, seen = (spec(**hosts.options(0)), spec(image="turns:1")), []

    def look():
        wait_until(lambda: are_stopped(workers(tmp_path)))
        seen.extend(workers(tmp_path))

    results = run_pair(*sides, None, at_turn(2, look))
    assert [(each.status, each.repeats[0].stop) for each in results] == [("ok", "turns")] * 2
    assert (len(seen), engine.containers) == (2, [])


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [(0, signal.SIGKILL, "failed"), (1, signal.SIGKILL, "failed"), (1, signal.SIGSTOP, "timeout")],
    ids=["the waiting side dies", "the working side dies", "the working side hangs"],
)
def test_a_side_s_end_ends_the_other(spec, tmp_path, store, victim, number, status):
    side = spec(**ENDLESS, stall_timeout=4)
    listener = at_turn(2, lambda: workers(tmp_path)[victim].send_signal(number), Block)
    results = run_pair(side, side, Store(), listener)
    assert (results[victim].status, results[1 - victim]) == (status, None)
    assert [folder.name for folder in store.glob("[0-9]*")] == [results[victim].id]


def test_a_refused_side_leaves_nothing(spec, store):
    with pytest.raises(UsageError, match="fewer than a batch"):
        run_pair(spec(**ENDLESS), spec(batch_size=1000), Store(), ignore_event)
    assert not list(store.glob("[0-9]*"))


def test_ctrl_z_wakes_no_waiting_side_and_ctrl_c_ends_both(spec, tmp_path):
    stopped = []

    def pause():
        over = threading.Event()
        for send in SIGNALS.on_pause:  # what Ctrl-Z does, short of stopping pytest
            send(Hold(over))
        threading.Timer(1, over.set).start()

    pausing = at_turn(2, pause, Block)

    def listen(event):
        pausing(event)
        if isinstance(event, Paused):
            stopped.append(any(are_stopped([each]) for each in workers(tmp_path)))
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run_pair(spec(**ENDLESS), spec(**ENDLESS), Store(), listen)
    assert stopped == [True]
    assert [each.status for each in Store().results(pytest.fail)] == ["interrupted"] * 2


@pytest.mark.parametrize(
    ("options", "metric", "cause"),
    [({}, "throughput", None), ({"cold": True}, "throughput", "--cold"), ({}, "wall_time", "wall")],
)
def test_a_comparison_says_how_it_ran(spec, options, metric, cause):
    side, printed = spec(max_time=0.1, **options), []
    found = compare_setups(side, side, Question(metric), 0.01, Store(), printed.append)
    assert (found.pairs, found.pairs_by_turns) == (1, 0 if cause else 1)
    assert cause in found.whole_processes_because if cause else not found.whole_processes_because
    assert any("whole processes" in line for line in printed) == bool(cause)


# Like a GPU with room for one.
EXCLUSIVE = """
import fcntl
held = open(__file__)
try:
    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    def build():
        raise MemoryError
"""


@pytest.mark.slow
def test_sides_that_do_not_fit_together_run_whole(model_file):
    side = make_spec("train", {"model": model_file(module_with("pass") + EXCLUSIVE), "steps": 3})
    found = compare_setups(side, side, Question(), 0.01, Store(), print)
    assert (found.pairs, found.pairs_by_turns) == (1, 0)
    assert "do not fit in memory" in found.whole_processes_because
    assert [each.status for each in Store().results(pytest.fail)] == ["ok", "ok"]


def test_room_is_judged_before_the_next_side_starts(monkeypatch):
    monkeypatch.setattr("trainmark.agent.turns.available_memory", lambda: 100)
    monkeypatch.setattr("trainmark.agent.turns.memory_limit", lambda: None)
    monkeypatch.setattr("trainmark.agent.turns.used_share_of_memory", {"GPU-0": 0.6}.get)
    first, second = TurnOrder(0, 2), TurnOrder(1, 2)
    assert [all_sides_fit(first, own, []) for own in (50, 100)] == [True, False]
    assert [all_sides_fit(order, 1, ["GPU-0"]) for order in (first, second)] == [False, True]
    monkeypatch.setattr("trainmark.agent.turns.memory_limit", lambda: 100)
    assert not all_sides_fit(first, 50, [])


@pytest.mark.slow
def test_a_job_on_two_hosts_takes_turns_with_two_local_ranks(model_file, hosts):
    common = {"model": model_file(module_with("time.sleep(0.01)")), "threads": 1, "max_time": 1.5}
    sides = (make_spec("train", common | own) for own in (hosts.options(0, 1), {"devices": 2}))
    results = run_pair(*sides, None, ignore_event)
    assert [(r.status, r.repeats[0].stop, len(r.ranks)) for r in results] == [
        ("ok", "turns", 2)
    ] * 2


def test_tune_s_close_calls_take_turns(model_file):
    start = make_spec("train", {"model": model_file(module_with("pass")), "max_time": 0.3})
    pair = Trials(start, 600, ignore_event).run_by_turns({"seed": 1}, {}, 300)
    assert [(each.result.spec["seed"], each.result.repeats[0].stop) for each in pair] == [
        (1, "turns"),
        (0, "turns"),
    ]
