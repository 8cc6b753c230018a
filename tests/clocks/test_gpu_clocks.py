"""Setting and restoring GPU clocks, against a stand-in for NVML."""

import contextlib
import subprocess
import sys

import pynvml
import pytest

from trainmark import UsageError
from trainmark.accelerators import clocks
from trainmark.accelerators.clocks import gpu_clocks, restore_left_behind
from trainmark.core.errors import RunError

HOLDER = """
import pynvml, sys
from trainmark.accelerators.clocks import gpu_clocks
assert pynvml.nvmlInit.__module__ == "nvml_stand_in"
with gpu_clocks(["GPU-bb"], (877, 900), print):
    print(flush=True)
    sys.stdin.read()
"""
UNSUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED
ONLY_LOCKS = {"DeviceSetApplicationsClocks": UNSUPPORTED}
ONE_MEMORY_SPEED = ONLY_LOCKS | {"DeviceSetMemoryLockedClocks": UNSUPPORTED}


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(clocks, "SETTLING_SECONDS", 0)


@contextlib.contextmanager
def another_run_that_is_then_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        assert holder.stdout.readline()
        yield
        holder.kill()


def notes_of_a_new_run():
    restore_left_behind((notes := []).append)
    return notes


@pytest.mark.parametrize(
    ("refusals", "kind"),
    [({}, "application"), (ONLY_LOCKS, "locked"), (ONE_MEMORY_SPEED, "locked")],
)
def test_only_the_named_card_is_set_and_it_gets_back_what_it_had(cards, refusals, kind):
    own = {"application": [877, 1530], "Gpu": None, "Memory": None}
    cards.change(refusals=refusals, **{"GPU-bb": own})
    before = cards.state()
    with (
        contextlib.suppress(KeyboardInterrupt),
        gpu_clocks(["GPU-bb"], (877, 900), pytest.fail) as kinds,
    ):
        assert (cards.graphics(), kinds) == ([1312, 900], {"GPU-bb": kind})
        raise KeyboardInterrupt
    assert (cards.state(), notes_of_a_new_run()) == (before, [])


@pytest.mark.parametrize(
    ("state", "wanted", "error", "message"),
    [
        ({}, (877, 1300), UsageError, "nearest are 1200, 1312, 1530"),
        ({}, (900, 900), UsageError, "no memory clock"),
        ({"refusals": {"DeviceSetApplicationsClocks": 4}}, (877, 900), UsageError, "requires root"),
        (
            {"refusals": ONLY_LOCKS | {"DeviceSetMemoryLockedClocks": 999}},
            (877, 900),
            UsageError,
            "NVML",
        ),
        ({"stuck": True}, (877, 900), RunError, "reports 877,1312"),
    ],
)
def test_clocks_that_do_not_take_stop_the_run(cards, state, wanted, error, message):
    cards.change(**state)
    with pytest.raises(error, match=message), gpu_clocks(["GPU-aa"], wanted, pytest.fail):
        pytest.fail("it ran")
    assert (cards.graphics(), notes_of_a_new_run()) == ([1312, 1312], [])


@pytest.mark.parametrize("refusals", [{}, ONLY_LOCKS])
def test_a_killed_runs_clocks_are_restored_but_not_a_living_ones(cards, refusals):
    cards.change(refusals=refusals)
    with another_run_that_is_then_killed():
        assert notes_of_a_new_run() == []
        with (
            pytest.raises(UsageError, match="another run"),
            gpu_clocks(["GPU-aa", "GPU-bb"], (877, 1200), pytest.fail),
        ):
            pytest.fail("it ran")
        assert cards.graphics() == [1312, 900]
    assert "Restored the clocks of GPU-bb" in notes_of_a_new_run()[0]
    assert (cards.graphics(), notes_of_a_new_run()) == ([1312, 1312], [])


def test_clocks_that_someone_has_set_since_the_kill_stay(cards):
    with another_run_that_is_then_killed():
        pynvml.nvmlDeviceSetApplicationsClocks("GPU-bb", 877, 1530)
    assert (notes_of_a_new_run(), cards.graphics()) == ([], [1312, 1530])


def test_a_restore_that_fails_is_told_and_tried_again(cards):
    with gpu_clocks(["GPU-aa"], (877, 900), (notes := []).append):
        cards.change(refusals={"DeviceResetApplicationsClocks": 4})
    assert "could not be restored" in notes[0]
    assert "Cannot restore" in notes_of_a_new_run()[0]
    cards.change(refusals={})
    with gpu_clocks(["GPU-aa"], (877, 1200), pytest.fail):
        assert cards.graphics() == [1200, 1312]
    assert cards.graphics() == [1312, 1312]
