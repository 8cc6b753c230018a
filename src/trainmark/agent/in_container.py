"""A benchmark in an image: a second agent runs inside, and this one passes its lines on."""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

import psutil

from trainmark.agent import processes, protocol
from trainmark.agent.child import Child, in_threads
from trainmark.agent.containers import Container, Mount, ask_engine
from trainmark.agent.run_program import Program, follow_program
from trainmark.agent.staging import on_this_host
from trainmark.agent.watchdog import GracefulStop, Watchdog
from trainmark.core import secrets
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Reporter
from trainmark.core.files import replacing
from trainmark.frameworks import FRAMEWORKS
from trainmark.monitors.process_tree import read_proc
from trainmark.spec.base import Spec
from trainmark.spec.watch import WatchSpec

_ORDER_WANTED = json.dumps({"ask": "order"})
_TIDYING_SECONDS = 1.5  # the inner agent sees for itself that the launcher has gone

# The program waits until the monitors run. It comes on standard input, where no list of
# processes and no `inspect` shows the values of --env.
_GATE = 'echo "$0"; IFS= read -r line && eval "$(printf %b "$line")"'

# The shell outlives the program, since the container's end would kill what is still at work. It
# reports the exit status on a named pipe, and stays stopped until the agent kills it.
_HOLD = (
    "{{ ({run} 2>&3 3>&-); }} 3>&2 2>/dev/null; code=$?; "
    "echo $code >{pipe} && while :; do kill -s STOP $$; done; exit $code"
)

# For any Python since 2.7.
_PROBE = """
import json, platform, sys
found = {"python": platform.python_version()}
for name in sys.argv[1:]:
    try:
        found.update(framework_version=str(__import__(name).__version__), framework=name)
        break
    except Exception:
        pass
print("\\ntrainmark " + json.dumps(found))
"""
_PROBE_SECONDS = 300


def run_worker_in_container(
    spec: Spec, container: Container, order: dict[str, Any], watchdog: Watchdog, report: Reporter
) -> None:
    paths, mounts = _shared_paths(spec)
    order = order | {"inside": True, "options": order["options"] | paths}
    network = ["--network=host"] * (getattr(spec, "hosts_count", 1) > 1)
    report.progress(f"Starting {spec.image}")
    report.forward(json.dumps({"ask": "script"}))
    script = watchdog.next_answer()
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        client = subprocess.Popen(
            container.command(mounts=mounts, more=network),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
        assert client.stdin
        assert client.stdout
        inward = _Inward(client.stdin, watchdog, script)
        for line in map(bytes.decode, protocol.marked_lines(client.stdout)):
            if line == protocol.GOODBYE:
                return
            if line == _ORDER_WANTED:
                inward.hand_over(order)
            else:
                report.forward(line)
        code = client.wait()
        stderr.seek(0)
        if (stderr_text := stderr.read()).strip().endswith(protocol.NO_PYTHON):
            raise UsageError(f"{spec.image}: {wire.NO_PYTHON} `trainmark watch` works with any.")
        raise container.failure(code, stderr_text)


def _shared_paths(spec: Spec) -> tuple[dict[str, Any], list[Mount]]:
    """The options that name this host's files, made absolute, and their mounts."""
    paths: dict[str, Any] = {}
    mounts: dict[str, bool] = {}
    for key in ("data", "checkpoint_dir"):
        if not (given := getattr(spec, key, None)):
            continue
        path = Path(os.path.normpath(on_this_host(given)))
        writable = key == "checkpoint_dir" and not getattr(spec, "eval", False)
        try:
            if writable:
                path.mkdir(parents=True, exist_ok=True)
            path.stat()
        except OSError as error:
            raise UsageError(f"Cannot mount {path}: {error.strerror}.") from None
        paths[key], mounts[str(path)] = str(path), writable
    paths["with"] = list(spec.with_)
    for index, requirement in enumerate(spec.with_):
        is_path = requirement.startswith((".", "/")) or requirement.endswith(".whl")
        if is_path and Path(requirement).exists():
            paths["with"][index] = str(Path(requirement).resolve())
            mounts.setdefault(paths["with"][index], False)
    return paths, [Mount(*each) for each in mounts.items()]


class _Inward:
    """The launcher's answers and commands, and heartbeats for as long as its own come."""

    def __init__(self, pipe: IO[bytes], watchdog: Watchdog, script: str) -> None:
        self._pipe, self._watchdog = pipe, watchdog
        self._lock, self._hung_up = threading.Lock(), threading.Event()
        self.say(script)
        in_threads([self._pass_answers, self._beat])

    def say(self, line: str) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError, ValueError):
            self._pipe.write(os.fsencode(line + "\n"))
            self._pipe.flush()

    def hand_over(self, order: dict[str, Any]) -> None:
        """From now on the inner agent pauses and ends the work."""

        def ask(number: signal.Signals) -> None:
            self.say(protocol.INTERRUPT if number == signal.SIGINT else protocol.TERMINATE)

        self._watchdog.running.wait()
        self._watchdog.pause = lambda paused: self.say(
            protocol.PAUSE if paused else protocol.RESUME
        )
        self.say(json.dumps(order))
        self._watchdog.graceful = GracefulStop(ask, None, _TIDYING_SECONDS)

    def _pass_answers(self) -> None:
        with contextlib.suppress(UsageError):
            while True:
                self.say(json.dumps(self._watchdog.next_answer()))
        self._hung_up.set()
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._pipe.close()

    def _beat(self) -> None:
        while not self._hung_up.wait(protocol.HEARTBEAT_SECONDS):
            self.say("")


def run_program_in_container(
    container: Container,
    spec: WatchSpec,
    order: dict[str, Any],
    watchdog: Watchdog,
    report: Reporter,
) -> None:
    report.emit("facts", software=_ask_image(container, order["likely_framework"], report))
    report.emit("facts", software={"environment": secrets.recorded(spec.env)})
    here = Path.cwd()
    # A home folder holds keys, and is where a command on a host starts.
    shared = [] if Path.home().resolve().is_relative_to(here) else [Mount(str(here), writable=True)]
    more = ["--init", *(f"--workdir={mount.path}" for mount in shared)]
    command = container.command("-c", _GATE, container.name, mounts=shared, more=more)
    pipe = subprocess.PIPE
    client = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
    assert client.stdout
    if f"{container.name}\n".encode() not in client.stdout:
        stderr_text = client.communicate()[1].decode(errors="replace")
        raise container.failure(client.returncode, stderr_text)
    child = Child(spec, {**os.environ, **spec.env}, watchdog, report)
    child.look_at(root := _first_process(container))
    program, script = Program(client, child), f"exec {shlex.join(spec.command)}"

    def pause(paused: bool) -> None:
        try:
            ask_engine(container.engine.program, "pause" if paused else "unpause", container.name)
        except RunError as error:  # it ran on while our clock stood still
            message = f"The container could not be paused, so its times are wrong: {error}"
            if paused:
                watchdog.tell(lambda: report.emit("failure", status="invalid", message=message))

    def release() -> "subprocess.Popen[bytes]":
        assert client.stdin
        feed = client.stdin
        in_threads([lambda: _feed(feed, spec, script, order["standard_input"], watchdog.running)])
        watchdog.pause = pause
        return client

    with contextlib.ExitStack() as stack:
        if holders := _within_reach(root):
            os.mkfifo(path := container.cache / f"{container.name}-status")
            stack.callback(path.unlink)
            status = stack.enter_context(path.open("r+b", buffering=0))
            program = _HeldProgram(client, child, holders, status)
            script = _HOLD.format(run=script, pipe=shlex.quote(str(path)))
        child.begin(release)
        follow_program(spec, program, watchdog, report)


class _HeldProgram(Program):
    """One whose processes we can see and signal. Any other gets signals through the client."""

    leftovers_fate = "ends with the container"

    def __init__(
        self,
        client: "subprocess.Popen[bytes]",
        child: Child,
        holders: list[psutil.Process],
        status: IO[bytes],
    ) -> None:
        super().__init__(client, child)
        self._holders, self._status = holders, status
        self.sessions = (os.getsid(holders[-1].pid),)

    def wait(self) -> int:
        while (code := self.process.poll()) is None:
            if select.select([self._status], [], [], 0.1)[0]:
                code = int(self._status.read(16))
                break
        self.child.mark_end()
        return code

    def living(self) -> list[psutil.Process]:
        if self.process.poll() is not None:  # the container is being removed
            return []
        found = processes.descendants(root=self._holders[0])
        return [each for each in found if each not in self._holders]

    def release(self) -> None:
        processes.signal_each(self._holders[-1:], signal.SIGKILL)
        self.process.wait()  # it passes on the last of the output


def _within_reach(root: int | None) -> list[psutil.Process]:
    """The container's init and its shell, if we may signal the latter."""
    with contextlib.suppress(psutil.Error):
        if root:
            holders = [first := psutil.Process(root), *first.children(recursive=True)]
            holders[-1].send_signal(0)
            return holders
    return []


def _first_process(container: Container) -> int | None:
    """None where the engine runs its containers in a virtual machine, or on another host."""
    arguments = ("container", "inspect", "--format={{.State.Pid}}", container.name)
    pid = int(ask_engine(container.engine.program, *arguments))
    return pid if container.name.encode() in read_proc(f"{pid}/cmdline") else None


def _feed(
    pipe: IO[bytes], spec: WatchSpec, run: str, standard_input: int | None, running: threading.Event
) -> None:
    variables = [f"{name}={value}" for name, value in spec.env.items()]
    script = "".join(f"export {shlex.quote(each)}; " for each in variables) + run
    with contextlib.suppress(OSError), pipe:
        pipe.write(os.fsencode(script.replace("\\", "\\\\").replace("\n", "\\n") + "\n"))
        pipe.flush()
        while standard_input is not None and running.wait():
            # During a pause, what is typed is the shell's.
            if select.select([standard_input], [], [], 0.1)[0] and running.is_set():
                if not (chunk := os.read(standard_input, 2**16)):
                    break
                pipe.write(chunk)
                pipe.flush()


def _ask_image(container: Container, likely: str | None, report: Reporter) -> dict[str, Any]:
    """Its Python, and the first framework that loads. An image never changes, so once is enough."""
    known = container.cache / f"framework-{likely}.json"
    if known.exists():
        return dict(json.loads(known.read_text()))
    report.progress("Asking the image for its framework")
    script = 'exec "$(command -v python || command -v python3)" -B -c "$0" "$@"'
    names = sorted(FRAMEWORKS, key=lambda name: name != likely)
    command = container.command(
        "-c", script, _PROBE, *names, name=f"{container.name}-probe", more=["--workdir=/"]
    )
    found: dict[str, Any] = {"framework": None, "framework_version": None}
    with contextlib.suppress(subprocess.TimeoutExpired):
        printed = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        ).stdout
        if answers := [line for line in printed.splitlines() if line.startswith(b"trainmark {")]:
            found |= json.loads(answers[-1].removeprefix(b"trainmark "))
    if not found["framework"]:
        report.note("No framework could be loaded in the image, so its version is unknown.")
    elif likely in (None, found["framework"]):  # or the likely one may load once it has a GPU
        with replacing(known) as partial:
            partial.write_text(json.dumps(found))
    return found
