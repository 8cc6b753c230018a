"""Work in a container image.

For a benchmark, a second agent runs inside, and this one relays its lines. For a watched program,
the agent stays outside, so that the image needs only `sh`.
"""

import contextlib
import dataclasses
import json
import os
import select
import shlex
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import psutil

from trainmark.agent import processes, protocol
from trainmark.agent.child import Child, in_threads
from trainmark.agent.containers import Container, Mount, ask_engine
from trainmark.agent.image_tags import tag_hint
from trainmark.agent.request import RunRequest
from trainmark.agent.run_program import Program, follow_program
from trainmark.agent.staging import absolute
from trainmark.agent.watchdog import GracefulStop, Watchdog
from trainmark.core import secrets
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Facts, Failure
from trainmark.core.files import replacing
from trainmark.core.heartbeats import LineSender
from trainmark.core.reporter import Reporter
from trainmark.core.result import Software
from trainmark.core.serialization import to_json
from trainmark.frameworks import FRAMEWORKS
from trainmark.monitors.process_tree import read_proc
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.watch import WatchSpec

if TYPE_CHECKING:
    from trainmark.agent.main import Agent

_REQUEST_WANTED = json.dumps({"ask": "request"})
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


def run_worker_in_container(agent: "Agent", container: Container) -> None:
    spec, plan, watchdog = agent.spec, agent.request.plan, agent.watchdog
    paths, mounts = _mounted(plan.paths, writes_checkpoints=not getattr(spec, "eval", False))
    plan = dataclasses.replace(plan, paths=paths)
    request = dataclasses.replace(agent.request, plan=plan, in_container=True)
    agent.report.progress(f"Starting {spec.image}")
    script = agent.ask("script")
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        flags = ["--network=host"] if plan.hosts_count > 1 else []
        client = container.start(mounts=mounts, flags=flags, stderr=stderr)
        assert client.stdin
        assert client.stdout
        inner = LineSender(client.stdin)
        inner.send(script)
        in_threads([lambda: _relay_answers(watchdog, inner)])
        for line in map(bytes.decode, protocol.marked_lines(client.stdout)):
            if line == protocol.GOODBYE:
                return
            if line == _REQUEST_WANTED:
                _hand_over(request, watchdog, inner)
            else:
                agent.writer.write_line(line)
        if (status := client.wait()) == protocol.NO_PYTHON_STATUS:
            raise UsageError(
                f"{spec.image}: {protocol.NO_PYTHON} `trainmark watch` works with any."
            )
        stderr.seek(0)
        raise container.failure(status, stderr.read())


def _mounted(paths: Paths, writes_checkpoints: bool) -> tuple[Paths, list[Mount]]:
    """This host's files by absolute paths, and their mounts."""
    mounts: dict[str, bool] = {}

    def mount(given: str | None, writable: bool = False) -> str | None:
        if not (path := absolute(given)):
            return None
        path = os.path.normpath(path)
        try:
            if writable:
                Path(path).mkdir(parents=True, exist_ok=True)
            Path(path).stat()
        except OSError as error:
            raise UsageError(f"Cannot mount {path}: {error.strerror}.") from None
        mounts[path] = writable or mounts.get(path, False)
        return path

    def requirement(text: str) -> str:
        is_path = text.startswith((".", "/")) or text.endswith(".whl")
        return (is_path and Path(text).exists() and mount(os.path.realpath(text))) or text

    found = dataclasses.replace(
        paths,
        data=mount(paths.data),
        checkpoint_dir=mount(paths.checkpoint_dir, writes_checkpoints),
        requirements=tuple(map(requirement, paths.requirements)),
    )
    return found, [Mount(*each) for each in mounts.items()]


def _relay_answers(watchdog: Watchdog, inner: LineSender) -> None:
    """Until the launcher has gone, which the inner agent then sees too."""
    with contextlib.suppress(UsageError):
        while True:
            inner.send(json.dumps(watchdog.next_answer()))
    inner.close()


def _hand_over(request: RunRequest, watchdog: Watchdog, inner: LineSender) -> None:
    """From now on the inner agent pauses and ends the work."""

    def stop(number: signal.Signals) -> None:
        inner.send(protocol.INTERRUPT if number == signal.SIGINT else protocol.TERMINATE)

    watchdog.running.wait()
    watchdog.pause = lambda paused: inner.send(protocol.PAUSE if paused else protocol.RESUME)
    inner.send(json.dumps(to_json(request)))
    watchdog.graceful = GracefulStop(stop, None, _TIDYING_SECONDS)


def run_program_in_container(
    agent: "Agent", spec: WatchSpec, plan: Plan, container: Container
) -> None:
    watchdog, report = agent.watchdog, agent.report
    found = _ask_image(container, tag_hint(spec.image or "").framework, report)
    report.emit(Facts(software=Software.of(found | {"environment": secrets.recorded(spec.env)})))
    here = Path.cwd()
    # A home folder holds keys, and is where a command on a host starts.
    shared = [] if Path.home().resolve().is_relative_to(here) else [Mount(str(here), writable=True)]
    flags = ["--init", *(f"--workdir={mount.path}" for mount in shared)]
    client = container.start("-c", _GATE, container.name, mounts=shared, flags=flags)
    assert client.stdout
    if f"{container.name}\n".encode() not in client.stdout:
        stderr_text = client.communicate()[1].decode(errors="replace")
        raise container.failure(client.returncode, stderr_text)
    child = Child(agent, plan, {**os.environ, **spec.env})
    child.look_at(root := _first_process(container))
    program, script = Program(client, child), f"exec {shlex.join(spec.command)}"

    def pause(paused: bool) -> None:
        try:
            ask_engine(container.engine.program, "pause" if paused else "unpause", container.name)
        except RunError as error:  # it ran on while our clock stood still
            message = f"The container could not be paused, so its times are wrong: {error}"
            if paused:
                watchdog.report_later(lambda: report.emit(Failure("invalid", message)))

    def release() -> "subprocess.Popen[bytes]":
        assert client.stdin
        feed = client.stdin
        in_threads(
            [lambda: _feed(feed, spec, script, agent.request.standard_input, watchdog.running)]
        )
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
        follow_program(agent, spec, program)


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
    variables = [f"{name}={value}" for name, value in secrets.for_a_program(spec.env).items()]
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
        "-c", script, _PROBE, *names, name=f"{container.name}-probe", flags=["--workdir=/"]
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
