"""--gpu-clocks in whole runs, whose agents have the stand-in for NVML."""

import json
from dataclasses import replace

import psutil
import pytest
from support import cli, is_alive, start, wait_until

from trainmark import UsageError
from trainmark.agent.placement import cards_used
from trainmark.agent.request import RunRequest
from trainmark.core.result import Machine
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan

MACHINE = Machine.of({"gpus": [{"uuid": uuid} for uuid in ("GPU-aa", "GPU-bb", "GPU-cc")]})
IN_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def cards_of(benchmark, options, environment):
    spec = make_spec(benchmark, {k: v for k, v in options.items() if k != "device_index"})
    plan = replace(Plan.for_spec(spec), device_index=options.get("device_index"))
    request = RunRequest.create(spec, plan, runs_user_program=benchmark == "watch")
    return cards_used(spec, request, MACHINE, environment)


@pytest.fixture(autouse=True)
def second_card_only(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def watch(*command):
    return "watch", "--json", "--no-monitors", "--gpu-clocks", "877,900", "--", *command


def test_the_clocks_hold_during_a_run_and_are_restored_after_its_failure(cards):
    done = cli(*watch("sh", "-c", 'cat "$0"; exit 1', cards.file))
    result = json.loads(done.stdout)
    assert "[877, 900]" in done.stderr
    assert (result["status"], result["spec"]["gpu_clocks"]) == ("failed", "877,900")
    assert result["settings"]["gpu_clock_kinds"] == {"GPU-bb": "application"}
    assert cards.graphics() == [1312, 1312]


def test_ctrl_c_restores_them(cards):
    with start(*watch("sleep", "60")) as run:
        wait_until(lambda: cards.graphics() == [1312, 900])
        run.terminate()
        run.communicate()
    assert (run.returncode, cards.graphics()) == (130, [1312, 1312])


def test_after_kill_9_a_run_without_the_flag_restores_them(cards):
    with start(*watch("sleep", "60")) as run:
        wait_until(
            lambda: (
                len(psutil.Process(run.pid).children(recursive=True)) > 1
                and cards.graphics() == [1312, 900]
            )
        )
        tree = psutil.Process(run.pid).children(recursive=True)
        for process in tree:
            process.kill()
        run.communicate()
    wait_until(lambda: not any(map(is_alive, tree)))
    assert cards.graphics() == [1312, 900]
    result = json.loads(cli("watch", "--json", "--no-monitors", "--", "true").stdout)
    assert any("Restored the clocks of GPU-bb" in note for note in result["notes"])
    assert cards.graphics() == [1312, 1312]


def test_a_benchmark_with_clocks_that_the_card_lacks_is_exit_2():
    done = cli("run", "--gpu-clocks", "877,901")
    assert (done.returncode, "GPU-bb has no graphics clock" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("benchmark", "options", "environment", "expected"),
    [
        ("train", {}, IN_ORDER, ["GPU-aa"]),
        ("train", {"devices": 2}, {}, ["GPU-aa", "GPU-bb"]),
        ("train", {"gpus": "2"}, {}, ["GPU-cc"]),
        ("train", {"each_device": True, "device_index": 1}, {}, ["GPU-bb"]),
        ("train", {}, {"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-a"}, ["GPU-cc"]),
        ("watch", {"command": "x"}, {}, ["GPU-aa", "GPU-bb", "GPU-cc"]),
    ],
)
def test_only_the_cards_that_the_run_uses(benchmark, options, environment, expected):
    assert cards_of(benchmark, options, environment) == expected


@pytest.mark.parametrize(
    ("options", "visible", "message"),
    [
        ({}, "1", "cannot tell"),
        ({}, "", "none is visible"),
        ({}, "MIG-dd", "whole card"),
        ({"gpu_clocks": "877"}, "", "MEMORY,GRAPHICS"),
        ({"gpu_clocks": "877,900", "device": "cpu"}, "", "needs a GPU"),
    ],
)
def test_what_is_unsure_is_refused(options, visible, message):
    with pytest.raises(UsageError, match=message):
        cards_of("train", options, {"CUDA_VISIBLE_DEVICES": visible})
