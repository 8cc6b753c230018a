"""Which runs `check` judges when none is named."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from support import COMMAND, cli, wait_until

from trainmark.store import Store

TRAINMARK = shlex.join(COMMAND)
CHECK = f"{TRAINMARK} check --gates min.yaml"
WATCH = ["watch", "--no-monitors", "--pattern", r"speed: (\S+)"]
BLOCK = """
with trainmark.monitor("{0}", warmup=1, no_monitors=True, quiet=True) as run:
    for _ in range(4):
        time.sleep(0.01)
        run.step({1})
"""


def watch(rate, first="true", flags=()):
    return shlex.join([*COMMAND, *WATCH, *flags, "--", "sh", "-c", f"{first}; echo speed: {rate}"])


def shell(script, new_session=True, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | variables
    return subprocess.Popen(
        ["sh", "-c", f"{script}; exit"], start_new_session=new_session, env=environment, **quiet
    )


def status(script, **options):
    process = shell(script, **options)
    process.communicate()
    return process.returncode


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Outside any CI job, with one gate that 1000 passes and 500 fails."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "CI_", "RUNNER_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "min.yaml").write_text("gates:\n- {min: 900}\n")
    return tmp_path


@pytest.mark.parametrize("new_session", [True, False], ids=["two shells", "two background jobs"])
def test_callers_that_share_a_store_each_judge_their_own(folder, new_session):
    waits = "touch started; until [ -e go ]; do sleep 0.05; done"
    slow = shell(f"{watch(500, waits)}; {CHECK}", new_session)
    wait_until((folder / "started").exists)
    assert status(f"{watch(1000)}; {CHECK}", new_session=new_session) == 0
    (folder / "go").touch()
    slow.communicate()
    assert slow.returncode == 1
    stranger = shell(CHECK)
    assert ("overlapped" in stranger.communicate()[1], stranger.returncode) == (True, 3)


def test_the_steps_of_a_ci_job_are_one_caller():
    first, second = ({"GITHUB_RUN_ID": "7", "RUNNER_NAME": name} for name in "ab")
    assert [status(watch(500), **first), status(watch(1000), **second)] == [0, 0]
    assert [status(CHECK, **first), status(CHECK, **second), status(CHECK)] == [1, 0, 0]


def test_order_does_not_depend_on_the_clock(store):
    status(watch(1000))
    (old,) = Store().ids()
    future = f"2999{old[4:]}"
    for file in [store / old / "result.json", *store.glob(".commands/*.runs")]:
        file.write_text(file.read_text().replace(old, future))
    (store / old).rename(store / future)
    assert status(f"{watch(500)}; {CHECK}") == 1
    assert [status(CHECK), status(f"{CHECK} latest")] == [1, 1]


@pytest.mark.parametrize(
    ("script", "runner", "expected"),
    [
        (BLOCK.format("slow", 1) + BLOCK.format("fast", 1000), "", 1),
        (BLOCK.format("fast", 1000) + "raise ValueError", "", 3),
        (BLOCK.format("fast", 1000) + "sys.exit(1)", f"{TRAINMARK} watch --", 3),
        (BLOCK.format("slow", 1) + "print('speed: 1000')", shlex.join([*COMMAND, *WATCH, "--"]), 1),
    ],
    ids=["two blocks", "a crash after a block", "a failing watched script", "a slow inner block"],
)
def test_a_script_is_one_command(folder, script, runner, expected):
    (folder / "x.py").write_text(f"import sys, time, trainmark\n{script}\n")
    assert status(f"{runner} {sys.executable} x.py; {CHECK}") == expected


@pytest.mark.parametrize(
    "command",
    [
        f"{sys.executable} -m trainmark.tf_cnn --model=nope",
        f"""{sys.executable} -c 'import trainmark; trainmark.run(model="nope")'""",
        f"{TRAINMARK} compare --a=--bogus --b ''",
        f"{TRAINMARK} rnu",
    ],
    ids=["tf_cnn_benchmarks", "trainmark.run", "compare", "typo"],
)
def test_a_refused_command_does_not_borrow_the_pass_before_it(command):
    assert status(f"{watch(1000)}; {command}; {CHECK}") == 3


def test_a_killed_command_is_an_error_until_another_has_run(folder):
    status(watch(1000))
    job = shell(f"exec {watch(1000, 'touch started; sleep 60')}")
    wait_until((folder / "started").exists)
    job.send_signal(signal.SIGKILL)
    job.wait()
    job.stderr.close()
    assert status(CHECK) == 3
    status(watch(1000))
    assert status(f"{TRAINMARK} results list; {TRAINMARK} run --help; {CHECK}") == 0


def test_a_log_that_is_imported_again_is_judged_again(folder):
    (folder / "slow.log").write_text("total images/sec: 500\n")
    again = f"{TRAINMARK} import slow.log"
    assert status(f"{again}; {watch(1000)}; {again}; {CHECK}") == 1


def test_a_run_that_was_copied_in_is_not_passed_over(store):
    status(watch(1000))
    status(watch(500, flags=["--results=other"]))
    (slow,) = Store("other").ids()
    shutil.copytree(f"other/{slow}", store / slow)
    assert status(CHECK) == 3


def test_gates_measure_and_judge_in_one_command(folder):
    flags = [*WATCH, "--gates", "min.yaml", "--junit", "gates.xml", "--json", "--"]
    for program, expected, text in [
        (["echo", "speed: 1000"], 0, 'failures="0" errors="0"'),
        (["echo", "speed: 500"], 1, 'failures="1"'),
        (["false"], 3, 'errors="1"'),
    ]:
        done = cli(*flags, *program)
        assert (done.returncode, json.loads(done.stdout)["benchmark"]) == (expected, "watch")
        assert text in (folder / "gates.xml").read_text()
    assert cli("run", "--model=nope", "--gates=min.yaml", "--junit=gates.xml").returncode == 2
    assert "Unknown model" in (folder / "gates.xml").read_text()
    assert cli("watch", "--gates=missing.yaml", "--", "touch", "ran").returncode == 2
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("same_shell", [True, False])
def test_a_script_that_starts_several_commands_is_one(folder, same_shell):
    (folder / "both.sh").write_text(f"{watch(500)}; {watch(1000)}; :")
    assert status(f"sh both.sh; {CHECK}" if same_shell else "sh both.sh") == same_shell
    assert status(CHECK) == 1


def test_a_newer_run_of_no_logged_command_is_not_passed_over():
    """As an earlier version of trainmark leaves it."""
    other = f"{watch(500, flags=['--results=other'])}; cp -r other/2* $TRAINMARK_RESULTS"
    assert status(f"{watch(1000)}; {other}; {CHECK}") == 3
