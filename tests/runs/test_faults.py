import json
import os
import signal

import psutil
import pytest
from support import TINY_FLAGS, cli, events_of, is_alive, module_with, start, wait_until


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "resnet5o"], "Did you mean resnet50"),
        (["--model", "torchvision:resnet5o"], "resnet50"),
        (["--model", "nowhere.py:build"], "nowhere.py does not exist"),
        (["--batch-size", "many"], "--batch-size"),
        (["--batch-size", "-1"], "--batch-size must be"),
        (["--bach-size", "1"], "--bach-size"),
        (["trian"], "trian"),
        (["--data", "nowhere"], "nowhere"),
        (["--data", "empty"], "empty"),
        (["--device", "gpu"], "finds no usable GPU"),
        (["--precision", "tf32"], "does not support tf32 on a CPU"),
        (["--model", "alexnet", "--dataset", "mnist"], "alexnet does not fit an input of size 28"),
        (["--env", "DNNL_DEFAULT_FPMATH_MODE=BF16"], "would change the arithmetic of fp32"),
        (["--compile", "--env", "CXX=/nowhere"], "there is no compiler"),
        (["--python", "nowhere"], "neither an interpreter nor an environment"),
        (["--trace", "nowhere/trace.json"], "Cannot write nowhere/trace.json"),
        (["--results", "/dev/null/store"], "Cannot store results"),
    ],
)
def test_bad_input_is_status_2_and_one_message(tmp_path, store, flags, message):
    (tmp_path / "empty").mkdir()
    done = cli("run", *flags, "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(store.glob("*/result.json"))


@pytest.mark.parametrize(
    ("statement", "flags", "status", "cause"),
    [
        ("raise KeyError('my fault')", [], "failed", "KeyError: 'my fault'"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", [], "failed", "Segmentation fault"),
        ("os.kill(os.getpid(), signal.SIGKILL)", [], "failed", "signal 9"),
        ("os._exit(0)", [], "incomplete", "exited early"),
        ("torch.empty(2**60, dtype=torch.uint8)", [], "out_of_memory", "allocate memory"),
        ("time.sleep(999)", ["--stall-timeout", 12], "timeout", "in forward"),
        ("x = x * torch.nan", [], "invalid", "The loss is nan at step 3"),
    ],
)
def test_a_failed_run_is_status_3_and_is_stored(store, model_file, statement, flags, status, cause):
    model = model_file(
        module_with(f"print('{{not json')\n            if self.steps == 3: {statement}")
    )
    done = cli("run", "--model", model, "--steps", 9, "--json", *flags)
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (3, status)
    assert cause in result["error"]
    assert cause in done.stderr
    assert json.loads((store / result["id"] / "result.json").read_text()) == result
    assert "{not json" in (store / result["id"] / "worker-0.log").read_text()
    assert "NaN" not in done.stdout


def test_timeout_ends_a_healthy_run():
    done = cli("run", *TINY_FLAGS, "--steps", 10**9, "--timeout", 1)
    assert done.returncode == 3
    assert "TIMEOUT: The run took longer than --timeout" in done.stdout


@pytest.mark.parametrize(
    ("victim", "number", "code", "status"),
    [
        ("command", signal.SIGINT, 130, "interrupted"),
        ("command", signal.SIGTERM, 130, "interrupted"),
        ("command", signal.SIGKILL, -9, "incomplete"),
        ("agent", signal.SIGKILL, 3, "failed"),
    ],
)
def test_no_process_outlives_a_signal(store, model_file, victim, number, code, status):
    escapes = victim == "command"
    child = f"self.steps == 1 and subprocess.Popen(['sleep', '99'], start_new_session={escapes})"
    run = start("run", "--model", model_file(module_with(child)), "--steps", 10**9)
    wait_until(lambda: sum(line.get("phase") == "settling" for line in events_of(store)) > 3)
    tree = psutil.Process(run.pid).children(recursive=True)
    assert len(tree) == 3
    os.kill(run.pid if victim == "command" else tree[0].pid, number)
    wait_until(lambda: not any(map(is_alive, tree)), seconds=5)
    run.communicate()
    (result,) = json.loads(cli("results", "list", "--json").stdout)
    assert (run.returncode, result["status"]) == (code, status)
    if status == "interrupted":
        assert result["metrics"]["steps"]["value"] > 0
