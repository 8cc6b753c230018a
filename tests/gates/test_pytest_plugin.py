import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import cli

from trainmark.store import Store

HEAD = """
import sys, pytest
from trainmark import Metric

def echo(trainmark, text, read=lambda log: {"Throughput": float(log.split()[-1])}, **options):
    return trainmark.watch(["echo", text], post_process=read, no_monitors=True, **options)
"""

WITHOUT_A_FRAMEWORK = """
def test_fast(trainmark):
    trainmark.check(echo(trainmark, "speed 7", repeats=2), min=5)

def test_slow(trainmark):
    trainmark.check(echo(trainmark, "speed 3"), "gates.yaml")

def test_empty(trainmark):
    echo(trainmark, "", lambda log: {})

def test_parser_raises(trainmark):
    echo(trainmark, "no number")

def test_crash(trainmark):
    trainmark.watch("sh -c 'echo 9; exit 1'", lambda log: {"throughput": 9})

def test_repeats(trainmark):
    times = iter([9, 11] + [10] * 3)
    run = echo(trainmark, "", lambda log: {"epoch": Metric(next(times), "s", "lower")}, repeats=2)
    assert trainmark.check(run, metric="epoch", max=13).judgements[0].processes == 5

def test_image(trainmark, trainmark_image):
    assert trainmark_image is None

@pytest.mark.images("one", "two")
def test_images(trainmark, trainmark_image):
    assert trainmark_image == "one"
"""

WITH_TORCH = """
@pytest.mark.cpu_only
@pytest.mark.framework_version("torch", ">=2.0")
def test_train(trainmark):
    run = trainmark.run(model="trivial", dataset="cifar10", batch_size=4, steps=3)
    trainmark.check(run, metric="parameters", min={"<2.0": 1e12, ">=2.0": 1})

@pytest.mark.framework_version("torch", "<2.0")
def test_old(trainmark):
    trainmark.run()

@pytest.mark.gpu_only
def test_gpu(trainmark):
    trainmark.run()

def test_script(trainmark):
    trainmark.check(echo(trainmark, "7", framework="torch"), min={"<2.0": 1, ">=2.0": 8})
"""


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    def outcomes(tests, *flags):
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        (tmp_path / "test_speed.py").write_text(HEAD + tests)
        command = [sys.executable, "-m", "pytest", "-p", "trainmark.pytest_plugin", *flags]
        flags = ["--strict-markers", "--junit-xml", "out.xml"]
        subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True)
        cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
        return {
            case.get("name").removeprefix("test_"): "".join(
                f"{each.tag}: {each.get('message')}" for each in case if each.get("message")
            )
            for case in cases
        }

    return outcomes


def test_programs_are_read_and_gated(outcomes, gate_file):
    gate_file("min: 5")
    found = outcomes(WITHOUT_A_FRAMEWORK)
    passed = [name for name, text in found.items() if not text]
    assert passed == ["fast", "repeats", "image", "images[one]"], found
    assert "Below the minimum" in found["slow"]
    assert "found no metrics" in found["empty"]
    assert " failed. " in found["crash"]
    statuses = [run.status for run in Store().results(pytest.fail)]
    assert statuses == ["ok", "ok", "incomplete", "incomplete", "failed", "ok", "ok"]


@pytest.mark.parametrize(
    ("tests", "status"),
    [
        ("def test_it(trainmark): assert False", 3),
        ("def test_it(missing_fixture, trainmark): pass", 3),
        ("import missing_module\ndef test_it(trainmark): pass", 3),
        ("def test_a(trainmark): echo(trainmark, '7')\ndef test_b(trainmark): assert False", 3),
        ("def test_it(trainmark): trainmark.check(echo(trainmark, '3'), min=5)", 1),
        ("def test_unrelated(): assert False", 0),
    ],
)
def test_check_does_not_pass_a_session_that_failed(outcomes, gate_file, tests, status):
    assert cli("watch", "--no-monitors", "--pattern", r"(\d)", "--", "echo", "7").returncode == 0
    assert any(outcomes(tests).values())
    assert cli("check", "--gates", gate_file("min: 5")).returncode == status


def test_images_come_from_the_command_line_too(outcomes, tmp_path):
    flags = ["--trainmark-image", "a", "--trainmark-image", "b"]
    tests = """
def test_it(trainmark): pass

@pytest.mark.parametrize("trainmark_image", [None])
def test_own(trainmark, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    echo(trainmark, "1")
"""
    found = outcomes(tests, *flags, "--trainmark-results", "kept")
    assert found == {"it[a]": "", "it[b]": "", "own[None]": ""}
    assert len(Store(tmp_path / "kept").ids()) == 1


def test_an_empty_image_name_is_not_this_machine(outcomes):
    found = outcomes("def test_it(trainmark): pass", "--trainmark-image=")
    assert list(found.values()) == ["error: collection failure"]


@pytest.mark.slow
def test_markers_ask_the_framework(outcomes):
    found = outcomes(WITH_TORCH)
    assert (found["train"], found["gpu"]) == ("", "skipped: needs a GPU")
    assert found["old"].startswith("skipped: needs torch<2.0")
    assert "Below the minimum for versions >=2.0" in found["script"]


def test_only_an_absent_framework_skips_and_a_broken_one_fails(outcomes):
    tests = """
from trainmark.core.result import Machine, Software
from trainmark.runner.target_probe import TargetInfo

@pytest.mark.framework_version("jax")
@pytest.mark.parametrize("case", ["absent", "broken", "unknown"])
def test_it(trainmark, monkeypatch, case):
    installed = {"absent": {}, "broken": {"jax": "0.4"}, "unknown": None}[case]
    found = TargetInfo(machine=Machine(), software=Software(installed=installed), missing=["Why."])
    monkeypatch.setattr("trainmark.pytest_plugin.bench.Session.probe", lambda *_: found)
    trainmark.run()
"""
    failure = "failure: Failed: Cannot load jax. Why."
    expected = {"it[absent]": "skipped: Why.", "it[broken]": failure, "it[unknown]": failure}
    assert outcomes(tests) == expected


def test_loading_the_plugin_loads_nothing_else():
    code = "import sys, pytest; old = {*sys.modules}; import trainmark.pytest_plugin; "
    code += "print(*sorted({*sys.modules} - old))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["trainmark", "trainmark.pytest_plugin"]
