"""The launcher's end of the link to an agent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator

from trainmark.core.events import Event
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import boot, linux
from trainmark.host.watchdog import HEARTBEAT_SECONDS

Listener = Callable[[Event], None]

_GRACE_SECONDS = 3.5


def run_agent(spec: Spec, repeat: int, listen: Listener) -> None:
    """Pass on every event of one process. However this ends, nothing is left running."""
    order = {"benchmark": spec.benchmark, "options": spec.to_options(), "repeat": repeat}
    command = [sys.executable, boot.__file__, "agent"]
    with (
        _lending_input(spec) as lent,
        tempfile.TemporaryFile("w+", errors="replace") as complaints,
        # In a session of its own, so that Ctrl-C reaches us alone and we end it in order.
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            text=True,
            env=linux.given_environment(),
            pass_fds=[] if lent is None else [lent],
            start_new_session=True,
        ) as agent,
    ):
        _converse(agent, json.dumps(order | {"standard_input": lent}), listen)
        if agent.wait():
            complaints.seek(0)
            message = f"The agent ended with status {agent.returncode}.\n{complaints.read()}"
            listen(
                {
                    "event": "failure",
                    "status": "failed",
                    "message": message.strip(),
                    "repeat": repeat,
                }
            )


@contextlib.contextmanager
def _lending_input(spec: Spec) -> Iterator[int | None]:
    """Our standard input under another number, since the agent's own is this link."""
    if not isinstance(spec, WatchSpec) or sys.__stdin__ is None:
        yield None
        return
    descriptor = os.dup(sys.__stdin__.fileno())
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _converse(agent: "subprocess.Popen[str]", order: str, listen: Listener) -> None:
    hang_up, heard_all = threading.Event(), threading.Event()
    errors: list[BaseException] = []

    def speak() -> None:
        assert agent.stdin
        with contextlib.suppress(BrokenPipeError), agent.stdin as pipe:
            print(order, file=pipe, flush=True)
            while not hang_up.wait(HEARTBEAT_SECONDS):
                print(file=pipe, flush=True)

    # On a thread, so that Ctrl-C cannot land in the middle of storing an event.
    def hear() -> None:
        assert agent.stdout
        try:
            for line in agent.stdout:
                if line.endswith("\n"):
                    listen(json.loads(line))
        except BaseException as error:
            errors.append(error)
            hang_up.set()
            for _ in agent.stdout:  # or it could not write its last words, and leave
                pass
        heard_all.set()

    for task in (speak, hear):
        threading.Thread(target=task, daemon=True).start()
    try:
        heard_all.wait()
    finally:
        hang_up.set()
        try:
            heard_all.wait(_GRACE_SECONDS)
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(1)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(agent.pid, signal.SIGKILL)
    if errors:
        raise errors[0]
