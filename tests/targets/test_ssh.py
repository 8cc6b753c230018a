"""Runs on real SSH servers."""

import contextlib
import json
import signal
import socket
import sys
import zipfile
from importlib.metadata import version

import psutil
import pytest
import sshd
from support import (
    TINY,
    TINY_FLAGS,
    cli,
    events_of,
    is_alive,
    module_with,
    run_ok,
    start,
    wait_until,
)

import trainmark
from trainmark.core.version import trainmark_facts
from trainmark.launchers import ssh
from trainmark.report.tables import print_sweep
from trainmark.report.text import console
from trainmark.runner.target_probe import probe_target

AWKWARD = """a b 'c' "d" $(touch hacked) `e` \\n ; é\nf"""
CHATTY = """
echo Welcome; printf 'no newline {"event": "done"}'; printf '\\377\\376' ; echo oops >&2
(while sleep 0.005; do printf 'tick' || exit; done) &
"""
MONITOR = """
from trainmark import Monitor

class Mine(Monitor):
    def sample(self):
        return {"answer": 42}
"""
QUICK = {"steps": 2, "warmup": 1, "compile": False}


def watch(*command, **options):
    return trainmark.run("watch", command=command, quiet=True, **options)


def log_of(store, result):
    return (store / result.id / "worker-0.log").read_text()


def test_a_bare_chatty_host_gets_every_value_as_text(hosts, bare_python, tmp_path, store):
    home = hosts.servers[0].home
    profile = f"{CHATTY}export PATH={bare_python} TRAINMARK_CACHE={tmp_path}/fresh\n"
    (home / ".profile").write_text(profile)
    (tmp_path / "mine.py").write_text(MONITOR)
    program = (
        "import importlib.util, json, os, sys; print('x' * 3_000_000); print('12.5 items')\n"
        "print(json.dumps([sys.argv[1].upper(), os.environ['VALUE'].upper(),"  # or it is hidden
        " os.getcwd(), sys.stdin.read(),"
        " importlib.util.find_spec('psutil')]))"
    )
    options = hosts.options(0)
    options["ssh_option"].append("SetEnv=TOKEN=hunter2")
    options |= {"env": {"VALUE": AWKWARD}, "monitor": [f"{tmp_path}/mine.py:Mine"]}
    result = watch(
        "python3", "-c", program, AWKWARD, pattern=r"([\d.]+) items", price_per_hour=9, **options
    )
    assert result.status == "ok", result.error
    long, _, seen = log_of(store, result).splitlines()
    assert long == "x" * 3_000_000
    assert json.loads(seen) == [AWKWARD.upper(), AWKWARD.upper(), str(home), "", None]
    assert not (home / "hacked").exists()
    assert "Mine" in result.monitors
    assert result.value("cost_per_million_samples") == pytest.approx(200)
    assert result.software.items() >= trainmark_facts().items()
    assert result.spec["host"] == hosts.addresses[:1]
    assert not any("hunter2" in file.read_text() for file in (store / result.id).iterdir())
    assert (tmp_path / "fresh").stat().st_mode & 0o077 == 0
    assert len(list((tmp_path / "fresh" / "shipped").iterdir())) == 3


@pytest.mark.slow
def test_a_model_file_goes_and_its_trace_comes_back(hosts, model_file, tmp_path):
    model = model_file(
        "import helper\n" + module_with("assert os.environ['VALUE'] == helper.VALUE")
    )
    (tmp_path / "helper.py").write_text(
        f"VALUE = {AWKWARD!r}\nassert not __file__.startswith({str(tmp_path)!r})\n"
    )
    trace = tmp_path / "trace.json"
    options = {"trace": trace, "checkpoint_dir": "saved", "env": {"VALUE": AWKWARD}}
    result = run_ok(model=model, host="host1", **options, **QUICK)
    assert json.loads(trace.read_text())["traceEvents"]
    assert list((hosts.servers[1].home / "saved").iterdir())
    paths = [result.spec[key] for key in ("model", "trace", "checkpoint_dir", "host")]
    assert paths == [model, str(trace), "saved", ["host1"]]


def test_each_host_runs_at_once_and_one_that_is_down_stops_no_other(hosts, tmp_path, capsys):
    meet = f'touch {tmp_path}/$(basename "$PWD"); until [ -e {tmp_path}/host0 -a -e {tmp_path}/host1 ]; do sleep 0.01; done'  # noqa: E501
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"ssh://127.0.0.1:{closed.getsockname()[1]}"
        names = ["host0", down, "host1"]
        found = trainmark.run(
            "watch", command=["sh", "-c", meet], host=names, each=True, timeout=60
        )
    assert [each.status for each in found] == ["ok", "failed", "ok"]
    assert [each.spec["host"] for each in found] == [[name] for name in names]
    assert f"Cannot reach {down}" in found[1].error
    assert found[0].machine["hostname"] != found[2].machine["hostname"]
    assert "\nhost1: " in "\n" + capsys.readouterr().err
    print_sweep(console(), found, tmp_path)
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert [down, "failed"] in rows
    assert ["host1", "ok"] in rows


def test_what_every_host_refuses_is_bad_input(hosts, store):
    with pytest.raises(trainmark.UsageError, match="Cannot run 'no-such-program'"):
        watch("no-such-program", host=["host0", "host1"], each=True)
    assert not list(store.glob("[0-9]*"))


def test_a_refused_key_is_a_stored_failure(hosts, tmp_path, store):
    sshd.new_key(tmp_path / "other")
    options = [f"IdentityFile={tmp_path}/other", f"UserKnownHostsFile={hosts.known_hosts}"]
    flags = [f"--ssh-option={option}" for option in options]
    done = cli("run", *TINY_FLAGS, "--host", hosts.addresses[0], *flags, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (3, "failed")
    assert hosts.addresses[0] in result["error"]
    assert "Permission denied" in result["error"]
    assert (store / result["id"]).is_dir()


def test_host_keys_are_checked(hosts, tmp_path):
    (tmp_path / "known").write_text(
        f"[127.0.0.1]:{hosts.servers[0].port} {hosts.servers[1].public_key}"
    )
    options = [f"IdentityFile={hosts.key}", f"UserKnownHostsFile={tmp_path}/known"]
    for address in hosts.addresses:  # one has changed, and one is unknown
        assert (
            "Host key verification failed" in watch("true", host=address, ssh_option=options).error
        )


def test_a_host_that_never_answers_is_named(hosts, monkeypatch):
    assert ssh.SshLauncher("host0", []).connect_timeout < 15
    (hosts.servers[0].home / ".profile").write_text("cat > /dev/null\n")
    monkeypatch.setattr(ssh, "_connect_timeout", lambda options: 0.5)
    assert watch("true", host="host0").error.startswith("host0 did not answer within 0.5 s")


def test_a_host_without_python_or_numpy_says_so(hosts, bare_python):
    (hosts.servers[0].home / ".profile").write_text(f"export PATH={bare_python}\n")
    with pytest.raises(trainmark.UsageError, match=r"bare/bin/python3 lacks NumPy.*--with torch"):
        run_ok(host="host0", **TINY)
    (bare_python / "python3").unlink()
    found = probe_target({"host": ["host0", "host1"], "model": "trivial"})
    assert found["device"] is None
    assert "no Python 3.10" in found["error"]
    assert watch(sys.executable, "-V", host="host0", python=sys.prefix).status == "ok"


def test_a_lost_connection_leaves_nothing_running(hosts, tmp_path):
    script = "sh -c 'echo ready; exec sleep 600'; :"
    with contextlib.ExitStack() as stack:
        launchers = {
            status: stack.enter_context(
                start(
                    "watch",
                    "--host=host0",
                    "--results",
                    tmp_path / status,
                    "--",
                    "sh",
                    "-c",
                    script,
                )
            )
            for status in ("interrupted", "incomplete", "failed")
        }
        assert [each.stdout.readline() for each in launchers.values()] == ["ready\n"] * 3
        clients = [psutil.Process(each.pid).children()[0] for each in launchers.values()]
        remote = hosts.servers[0].sessions()
        launchers["interrupted"].send_signal(signal.SIGINT)
        launchers["incomplete"].kill()
        clients[2].kill()
        for each in launchers.values():
            each.communicate()
    wait_until(lambda: not any(map(is_alive, [*clients, *remote])), 20)
    for status in launchers:
        (result,) = trainmark.load(results=tmp_path / status)
        assert result.status == status
        assert "start" in [event["event"] for event in events_of(tmp_path / status)]


def test_a_job_ends_at_once_when_a_host_cannot_take_part(hosts, bare_python):
    (hosts.servers[1].home / ".profile").write_text("exit 7\n")
    result = trainmark.run(host=["host0", "host1"], quiet=True, **TINY)
    assert result.status == "failed"
    assert result.error.startswith("Cannot start on host1")
    (hosts.servers[1].home / ".profile").write_text(f"export PATH={bare_python}\n")
    with pytest.raises(trainmark.UsageError, match=r"^On host1: .* lacks NumPy"):
        run_ok(host=["host0", "host1"], **TINY)
    wait_until(lambda: not hosts.servers[0].sessions(), 20)


def test_what_ends_an_agent_is_told_without_the_banner(hosts):
    result = watch("sh", "-c", "echo last words > /proc/$PPID/fd/2; kill -9 $PPID", host="host0")
    assert result.error == "Lost host0: ssh ended with status 255.\nlast words"


@pytest.mark.slow
def test_info_describes_a_host(hosts):
    found = json.loads(cli("info", *hosts.flags(1), "--json").stdout)
    assert (found["device"], found["software"]["framework"]) == ("cpu", "torch")
    assert found["software"]["framework_version"].startswith(version("torch").partition("+")[0])


@pytest.mark.slow
def test_two_hosts_are_one_job_with_one_result(hosts, store, model_file):
    model = model_file(module_with("pass"))
    result = run_ok(model=model, host=["host0", "host1"], price_per_hour=3.6, **QUICK)
    assert [folder.name for folder in store.glob("[0-9]*")] == [result.id]
    assert result.value("samples") == 2 * 2 * 8
    assert len(result.ranks) == len(result.machine["hosts"]) == result.spec["hosts_count"] == 2
    assert result.spec["rendezvous"].startswith("127.0.0.1:")
    assert result.requested["rendezvous"] is None
    assert result.value("cost_per_million_samples") == pytest.approx(
        2000 / result.value("throughput")
    )


@pytest.mark.slow
def test_the_first_failure_in_a_job_is_the_one_shown(hosts, model_file):
    model = model_file(module_with("assert 'host1' not in os.environ['HOME'], 'the real cause'"))
    result = trainmark.run(model=model, quiet=True, **hosts.options(), **QUICK)
    assert (result.status, result.error) == ("failed", "Rank 1: AssertionError: the real cause")
    wait_until(lambda: not any(server.sessions() for server in hosts.servers), 20)


@pytest.mark.slow
def test_with_builds_an_environment_on_a_host_without_pip(hosts, bare_python, tmp_path):
    """With a stand-in for the framework, and no index."""
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    for name in ("numpy", "jax"):
        with zipfile.ZipFile(wheels / f"{name}-9.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "import sys; sys.exit(f'loaded in {sys.prefix}')")
            about = f"{name}-9.0.dist-info"
            wheel.writestr(
                f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 9.0"
            )
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{about}/RECORD", "")
    (hosts.servers[0].home / ".profile").write_text(
        f"export PATH={bare_python} TRAINMARK_CACHE={tmp_path}/fresh UV_NO_CONFIG=1 UV_OFFLINE=1 "
        f"UV_FIND_LINKS={wheels}\n"
    )
    result = trainmark.run(host="host0", framework="jax", with_="jax==9.0", quiet=True, **TINY)
    assert f"loaded in {tmp_path}/fresh/environments/" in result.error


def test_a_timeout_ends_the_program_on_the_host(hosts):
    script = "trap '' INT TERM; echo $$; exec sleep 600"
    done = cli(
        "watch",
        "--host",
        "host0",
        "--timeout",
        0.5,
        "--grace-period",
        0.5,
        "--",
        "sh",
        "-c",
        script,
    )
    assert (done.returncode, "TIMEOUT" in done.stdout + done.stderr) == (3, True)
    assert not psutil.pid_exists(int(done.stdout.split()[0]))
