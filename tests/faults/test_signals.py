"""Ctrl-Z, Ctrl-C and SIGTERM, which must never cost the user's work or bend a figure."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import sshd
from support import COMMAND, cli, events_of, is_alive, module_with, start, wait_until

import trainmark
from trainmark.agent import run_program
from trainmark.core.events import Block, Measurement
from trainmark.runner.watch import without_pauses
from trainmark.spec.plan import Plan

# It works until the file `go` exists. After a signal, it saves once the file `may_save` exists.
PROGRAM = """
import os, signal, sys, time
os.chdir(os.path.dirname(__file__))
got = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
for _ in range(5):
    print("speed: 100")
print("pid", os.getpid(), flush=True)
before = time.monotonic()
while not (got or os.path.exists("go")):
    time.sleep(0.01)
print("speed:", min(100, 1 / (time.monotonic() - before)), flush=True)
while got and not os.path.exists("may_save"):
    print("saving", flush=True)
    time.sleep(0.05)
with open("saving", "w") as file:
    file.write(" ".join(got))
os.rename("saving", "saved")
"""
PAUSE = 1.5


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    yield [sys.executable, str(tmp_path / "program.py")]
    for name in ("go", "may_save"):  # so that a failed test leaves nothing running
        (tmp_path / name).touch()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with sshd.serving(tmp_path_factory.mktemp("ssh"), count=2) as hosts:
        yield hosts


@pytest.fixture(params=["here", "ssh"])
def place(request):
    return request.getfixturevalue("hosts").flags(0) if request.param == "ssh" else []


class Terminal:
    """An interactive shell, with job control, on a pseudo-terminal."""

    def __init__(self):
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        self._seen = ""
        login = 'exec bash --norc --noediting -i <>"$0" >&0 2>&0'  # opening it makes it ours
        environment = os.environ | {"HISTFILE": "", "TERM": "dumb"}
        self.shell = psutil.Popen(
            ["bash", "-c", login, os.ttyname(slave)], start_new_session=True, env=environment
        )
        self._slave = slave

    def type(self, keys):
        os.write(self._master, keys.encode())

    def run(self, *command):
        self.type(shlex.join(map(str, command)) + "\n")

    def expect(self, pattern):
        def has_come():
            with contextlib.suppress(BlockingIOError):
                self._seen += os.read(self._master, 2**16).decode(errors="replace")
            return re.search(pattern, self._seen)

        wait_until(has_come)
        found = re.search(pattern, self._seen)
        self._seen = self._seen[found.end() :]
        return found

    def pause(self, processes):
        self.type("\x1a")
        self.expect("Stopped")
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))

    def finish(self):
        """The exit status of the job, continued."""
        self.type("fg; echo status=$?\n")
        return int(self.expect(r"status=(\d+)")[1])

    def close(self):
        for process in [*self.shell.children(), self.shell]:
            process.kill()
        self.shell.wait()
        os.close(self._master)
        os.close(self._slave)


@pytest.fixture
def terminal():
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


def saved(folder):
    wait_until((folder / "saved").exists)
    return (folder / "saved").read_text()


def read_until(stream, text):
    return next(line for line in stream if text in line)


def pause_of(store):
    (seconds,) = [event["seconds"] for event in events_of(store) if event["event"] == "pause"]
    return seconds


def test_ctrl_z_pauses_a_watched_tree_and_is_not_timed(terminal, program, place, tmp_path, store):
    flags = ["--pattern", r"speed: (\S+)", *place]
    began = time.monotonic()
    terminal.run(*COMMAND, "watch", *flags, "--", "sh", "-c", f"setsid {shlex.join(program)}; :")
    inner = psutil.Process(int(terminal.expect(r"pid (\d+)\s")[1]))
    terminal.pause([inner, inner.parent()])
    (tmp_path / "go").touch()
    time.sleep(PAUSE)
    assert not (tmp_path / "saved").exists()
    assert (terminal.finish(), saved(tmp_path)) == (0, "")
    (result,) = trainmark.load()
    times = {event["event"]: event.get("time") for event in events_of(store)}
    assert result.value("wall_time") == times["ended"] - times["start"]
    assert result.value("wall_time") + pause_of(store) < time.monotonic() - began
    assert pause_of(store) > PAUSE / 2
    assert result.value("throughput") == pytest.approx(100)
    assert any("slowest window" in note for note in result.notes)


LIMITS = """
import time
from trainmark.core import heartbeats, pauses
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan
from trainmark.agent import protocol, watchdog
from trainmark.agent.request import RunRequest
pauses.create()
spec, channel = make_spec("train", {"timeout": 0.2, "stall_timeout": 0.2}), protocol.Channel(2)
request = RunRequest.create(spec, Plan())
dog = watchdog.Watchdog(spec, request, channel, Reporter(EventWriter(channel)))
while not pauses.is_on():
    time.sleep(0.01)
dog.watch_worker()
heartbeats.LIMIT_SECONDS = time.monotonic() - dog._heard_at + 0.2
time.sleep(0.8)
print(dog.failure, flush=True)
while not dog.failure:
    time.sleep(0.01)
"""


def test_a_pause_outlasts_the_timeout_the_stall_limit_and_the_heartbeat():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LIMITS], text=True, **pipes) as agent:
        print("pause", file=agent.stdin, flush=True)
        assert agent.stdout.readline() == "None\n"
        print("resume", file=agent.stdin, flush=True)
        assert agent.wait(60) == 0


def blocks_at(*rates):
    return [Block(phase="measure", steps=1, work=1, seconds=1 / r) for r in rates]


@pytest.mark.parametrize(
    ("rates", "kept"),
    [
        ((100, 2, 99, 101), [100, 99, 101]),
        ((100, 100, 100, 100, 10, 20, 30), []),  # a running average
        ((2,), []),
    ],
)
def test_a_logs_rate_leaves_out_a_pause_or_is_unknown(rates, kept):
    total = Measurement("throughput", 7, "images/s")
    events = [*blocks_at(*rates), total]
    assert without_pauses(events, 0) == events
    *found, note = without_pauses(events, 1)
    assert (found, "no rate" in note.text) == (blocks_at(*kept), not kept)


def test_a_trainmark_killed_while_paused_lets_its_program_save(terminal, program, place, tmp_path):
    terminal.run(*COMMAND, "watch", *place, "--", *program)
    inner = psutil.Process(int(terminal.expect(r"pid (\d+)\s")[1]))
    agent = inner.parent()
    terminal.pause([inner])
    terminal.shell.children()[0].kill()
    wait_until(lambda: inner.status() != psutil.STATUS_STOPPED)
    time.sleep(0.3)  # in which it prints, with nobody to read it
    (tmp_path / "may_save").touch()
    assert saved(tmp_path) == "SIGTERM"
    wait_until(lambda: not is_alive(agent))


@pytest.mark.parametrize(
    ("place", "number"), [("here", signal.SIGTERM), ("ssh", signal.SIGINT)], indirect=["place"]
)
def test_a_program_gets_the_signal_once_and_time_to_save(program, place, tmp_path, number):
    flags = [*place, "--grace-period", 0]  # which does not apply
    with start("watch", *flags, "--", "sh", "-c", f"{shlex.join(program)}; :") as run:
        read_until(run.stdout, "pid")
        run.send_signal(number)
        read_until(run.stderr, "Waiting for the program to end; Ctrl-C again")
        run.send_signal(signal.SIGTERM)  # as `timeout` and CI runners repeat themselves
        for _ in range(10):
            read_until(run.stdout, "saving")
        (tmp_path / "may_save").touch()
        run.communicate()
    assert (run.returncode, (tmp_path / "saved").read_text()) == (130, number.name)


def test_a_second_ctrl_c_kills_on_every_host(program, hosts, tmp_path):
    with start("watch", *hosts.flags(), "--each", "--", *program) as run:
        inner = [psutil.Process(int(read_until(run.stdout, "pid").split()[1])) for _ in range(2)]
        run.send_signal(signal.SIGINT)
        read_until(run.stderr, "Ctrl-C again")
        assert all(map(is_alive, inner))
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert (run.returncode, any(map(is_alive, inner))) == (130, False)
    for result in trainmark.load():
        assert "Killed while waiting for the program to end." in result.notes


def test_a_timeout_states_the_time_to_save(tmp_path):
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; touch {tmp_path}/saved"
    with start("watch", "--timeout", 0.5, "--", "sh", "-c", f"trap '' TERM; {script}") as run:
        read_until(run.stderr, "Waiting up to 300 s for the program to end")
        (tmp_path / "go").touch()
        run.communicate()
    assert (trainmark.load()[0].status, (tmp_path / "saved").exists()) == ("timeout", True)


def leaving_behind(folder):
    upload = f"until [ -e {folder}/go ]; do sleep 0.05; done; echo sent; touch {folder}/saved"
    return ["--", "sh", "-c", f"({upload}) &"]


def test_what_a_program_leaves_running_is_waited_for(tmp_path, store):
    with start("watch", *leaving_behind(tmp_path)) as run:
        read_until(run.stderr, "running. Waiting up to 300 s")
        (tmp_path / "go").touch()
        printed, _ = run.communicate()
    assert (run.returncode, printed, (tmp_path / "saved").exists()) == (0, "sent\n", True)
    times = {event["event"]: event.get("time") for event in events_of(store)}
    assert times["ended"] < times["done"] - 0.4


def test_what_outlasts_the_wait_goes_on_and_holds_no_pipe_of_ours(place, tmp_path):
    done = cli("watch", *place, "--grace-period", 0, *leaving_behind(tmp_path))
    assert (done.returncode, "it goes on" in done.stderr) == (0, True)
    (tmp_path / "go").touch()
    assert saved(tmp_path) == ""


def test_ctrl_c_ends_the_wait_and_not_the_upload(tmp_path):
    with start("watch", *leaving_behind(tmp_path)) as run:
        read_until(run.stderr, "Ctrl-C stops waiting")
        run.send_signal(signal.SIGINT)
        assert "it goes on" in run.communicate()[1]
    (tmp_path / "go").touch()
    assert saved(tmp_path) == ""


def test_an_idle_daemon_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(run_program, "_IDLE_SECONDS", 0.2)
    said = []
    report = type("Report", (), {"progress": said.append, "note": said.append})
    spec = run_program.WatchSpec(command=("x",), grace_period=1e9)
    with psutil.Popen(["sleep", "600"]) as daemon:
        program = run_program.Program(daemon, None)
        program.living = lambda: [daemon]
        request, watchdog = SimpleNamespace(plan=Plan()), SimpleNamespace(failure=None)
        agent = SimpleNamespace(request=request, watchdog=watchdog, report=report)
        run_program._wait_for_leftovers(agent, spec, program)
        assert is_alive(daemon)
        daemon.kill()
    assert f"Stopped waiting for sleep (pid {daemon.pid})" in said[-1]


MONITORED = """
import os, sys, time, trainmark
began = time.monotonic()
with trainmark.monitor(warmup=1, quiet=True) as run:
    for step in range(6):
        if step == 3:
            print("pid", os.getpid(), flush=True)
        while step == 3 and not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        time.sleep(0.06)
        run.step()
        time.sleep(0.15 * (step == 3))
print("took", time.monotonic() - began)
"""


@pytest.mark.parametrize("around", [[], [*COMMAND, "watch", "--"]])
def test_a_monitored_block_does_not_time_a_pause(terminal, tmp_path, store, around):
    (tmp_path / "own.py").write_text(MONITORED)
    terminal.run(*around, sys.executable, tmp_path / "own.py", tmp_path / "go")
    terminal.pause([psutil.Process(int(terminal.expect(r"pid (\d+)\s")[1]))])
    time.sleep(PAUSE)
    (tmp_path / "go").touch()
    terminal.type("fg; echo status=$?\n")
    took = float(terminal.expect(r"took (\S+)\s")[1])
    terminal.expect("status=0")
    (result,) = [each for each in trainmark.load() if each.benchmark == "monitor"]
    assert result.value("wall_time") < took - PAUSE / 2
    assert result.value("seconds") < took - PAUSE
    assert result.value("steps") in (3, 4)
    assert "The steps around a pause are left out of the throughput." in result.notes


def ranks_are_stepping(store):
    return sum(event["event"] == "block" for event in events_of(store)) > 4


@pytest.mark.parametrize(
    "where",
    ["one", pytest.param("hosts", marks=pytest.mark.slow)],
)
def test_a_run_pauses_and_ctrl_c_saves(terminal, model_file, tmp_path, store, where, request):
    flags = request.getfixturevalue("hosts").flags() if where == "hosts" else []
    record = f"self.steps == 1 and open(f'{tmp_path}/pid-{{os.getpid()}}', 'w')"
    model = model_file(module_with(f"{record}; time.sleep(0.02)"))
    flags += ["--steps", 10**8, "--no-compile", "--checkpoint-dir", tmp_path / "saved"]
    terminal.run(*COMMAND, "run", "--model", model, *flags)
    wait_until(lambda: ranks_are_stepping(store))
    terminal.pause([psutil.Process(int(file.name[4:])) for file in tmp_path.glob("pid-*")])
    time.sleep(PAUSE)
    terminal.type("fg\n")
    wait_until(lambda: "pause" in [event["event"] for event in events_of(store)][:-3])
    terminal.type("\x03")
    step = int(terminal.expect(r"Saved a checkpoint at step (\d+)")[1])
    terminal.type("echo status=$?\n")
    assert terminal.expect(r"status=(\d+)")[1] == "130"
    (result,) = trainmark.load()
    assert (result.status, result.error) == ("interrupted", "The run was interrupted.")
    blocks = [event for event in events_of(store) if event["event"] == "block"]
    assert step == sum(block["steps"] for block in blocks)
    assert [file.name for file in tmp_path.glob("saved/step-*")] == [f"step-{step:09}.safetensors"]
    timed = [block for block in blocks if block["phase"] != "compile"]
    assert max(block["seconds"] for block in timed) < pause_of(store)
    assert max(max(block["step_ns"]) for block in timed) < pause_of(store) * 1e9


def test_a_run_on_a_thread_pauses_with_its_script(program, tmp_path, store):
    """On a thread, where Python allows no handlers."""
    script = f"""
import signal, threading, trainmark
before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTSTP)
trainmark.run("watch", command=["true"], quiet=True)
assert before == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTSTP))
def work():
    print(trainmark.run("watch", command={program!r}, quiet=True).to_dict()["notes"])
(thread := threading.Thread(target=work)).start()
thread.join()
"""
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as run:
        wait_until(lambda: any("pid" in log.read_text() for log in store.glob("*/*.log")))
        inner = run.children(recursive=True)[-1]
        run.suspend()
        wait_until(lambda: inner.status() == psutil.STATUS_STOPPED)
        (tmp_path / "go").touch()
        run.resume()
        assert "Paused for" in json.dumps(run.communicate()[0])
