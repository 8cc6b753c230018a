import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import COMMAND, TINY, cli, is_alive, run_ok, start

from trainmark.core.secrets import masked_command


def test_streams_and_environment_are_untouched(store):
    environment = {name: os.environ[name] for name in ("PATH", "TRAINMARK_RESULTS")}
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    data = bytes(range(256)) * 2000
    command = ["sh", "-c", r"cat; env; printf 'a\377\r' >&2; echo $# $1", "sh", "--json", ""]
    options = {"input": data, "env": environment, "capture_output": True}
    alone = subprocess.run(command, **options)
    watched = subprocess.run([*COMMAND, "watch", "--", *command], **options)
    assert (watched.returncode, watched.stdout) == (0, alone.stdout)
    assert watched.stderr.startswith(alone.stderr)
    (log,) = store.glob("*/worker-0.log")
    assert log.stat().st_size == len(alone.stdout + alone.stderr)


def test_a_failure_keeps_its_exit_status_and_can_be_shown(watch):
    result = watch("print('said'); raise SystemExit(7)", status="failed")
    assert (result["exit_status"], result["metrics"]["throughput"]["value"]) == (7, None)
    assert result["printed"].startswith("said\n")
    assert "status 7" in cli("results", "show").stdout
    assert "(watch: " in cli("results", "list").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "after --"),
        (["true"], "Put --"),
        (["--", "/no/such/program"], "Cannot run"),
        (["--pattern", "(", "--", "true"], "--pattern"),
        (["--monitor", "json:JSONDecoder", "--", "true"], "not a subclass"),
    ],
)
def test_bad_input_is_refused(arguments, message, store):
    done = cli("watch", *arguments)
    assert (done.returncode, list(store.glob("*/result.json"))) == (2, [])
    assert message in done.stderr


def test_stated_totals_combine_as_work_over_time(watch, tmp_path):
    source = f"""
import os
print("total images/sec:", 300.0 if os.path.exists({str(tmp_path / "ran")!r}) else 100.0)
open({str(tmp_path / "ran")!r}, "w")
"""
    rate = watch(source, "--repeats", 2)["metrics"]["throughput"]
    assert (rate["value"], rate["interval"]) == (pytest.approx(150), "between_runs")


def test_a_pattern_reads_a_format_of_ones_own(watch):
    flags = ("--pattern", r"speed=([\d.]+)")
    result = watch("for _ in range(20): print('speed=40')", *flags)
    assert result["metrics"]["throughput"]["value"] == pytest.approx(40)
    assert "--pattern" in watch("print('nothing')", *flags, status="incomplete")["error"]


def test_a_timeout_ends_the_program(watch):
    result = watch("import time; time.sleep(600)", "--timeout", 0.2, status="timeout")
    assert result["exit_status"] == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_command(number, store):
    with start("watch", "--", "sh", "-c", "sh -c 'echo $$; exec sleep 600'; :") as process:
        stray = psutil.Process(int(process.stdout.readline()))
        process.send_signal(number)
    psutil.wait_procs([stray], 60)
    assert not is_alive(stray)
    (file,) = store.glob("*/result.json")
    status = "interrupted" if number == signal.SIGINT else "incomplete"
    assert json.loads(file.read_text())["status"] == status


def test_a_reader_that_leaves_ends_the_program():
    with start("watch", "--", "yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == 130


@pytest.mark.parametrize(
    "command",
    [
        ["--token", "hunter2"],
        ["--hf_token=hunter2 hunter2"],
        ["--wandb-api-key", "hunter2"],
        ["AWS_SECRET_ACCESS_KEY=hunter2"],
        ["PGPASSWORD=hunter2"],
        ["-c", "API_KEY='a hunter2' python x.py --password hunter2"],
        ["https://me:hunter2@host/x?signature=hunter2"],
        ["-H", "Authorization: Bearer hunter2"],
        ['{"apiKey": "hunter2"}'],
        ["hf_hunter2" + "a" * 30],
    ],
)
def test_secrets_are_masked(command):
    assert "hunter2" not in " ".join(masked_command(["program", *command]))


def test_ordinary_arguments_are_kept():
    command = ["python", "--max-tokens", "5", "--tokenizer=gpt2", "--monkey", "1", "--lr=0.1"]
    assert masked_command(command) == command


def test_the_store_holds_no_secret(store):
    assert cli("watch", "--", "false", "--token", "hunter2").returncode == 3
    assert not any("hunter2" in file.read_text() for file in store.glob("*/*"))


def test_a_users_monitors_run_and_may_fail(watch, tmp_path):
    (tmp_path / "own.py").write_text("""
import time, trainmark

class Fan(trainmark.Monitor):
    channels = {"speed": trainmark.Channel("rpm")}
    def sample(self):
        print("not an event")
        return {"speed": 1200}

class Broken(trainmark.Monitor):
    def sample(self):
        raise OSError("unplugged")

class Hung(trainmark.Monitor):
    def sample(self):
        return {}
    def stop(self):
        time.sleep(600)
""")
    flags = [f"--monitor={tmp_path}/own.py:{name}" for name in ("Fan", "Broken", "Hung")]
    result = watch("pass", *flags)
    speed = result["monitors"]["Fan"]["channels"]["speed"]
    assert (speed["peak"], speed["unit"]) == (1200, "rpm")
    assert any("unplugged" in note for note in result["notes"])
    assert result["monitors"]["Hung"]["missing_because"] == "It did not answer."


def test_monitors_can_be_turned_off():
    done = cli("watch", "--json", "--no-monitors", "--", sys.executable, "-c", "b'x' * 10**8")
    result = json.loads(done.stdout)
    assert result["monitors"] == {}
    assert result["metrics"]["cpu_time"]["value"] > 0


def test_a_benchmark_is_monitored_by_phase():
    result = run_ok(**TINY, max_time=1)
    assert result.phases["measure"] == pytest.approx(result.value("seconds"), abs=0.25)
    cores = result.monitors["cpu"]["channels"]["cores"]
    assert {"startup", "measure"} <= cores["phases"].keys()
    assert cores["total"] == pytest.approx(result.value("cpu_time"), rel=0.1)
