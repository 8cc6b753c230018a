"""The launcher's end of the link to an agent: here, or over SSH."""

import base64
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trainmark.agent import boot, protocol
from trainmark.agent.protocol import GOODBYE, HEARTBEAT_SECONDS, marked_lines
from trainmark.core.errors import UsageError
from trainmark.core.events import Event
from trainmark.core.version import trainmark_facts
from trainmark.launchers import ssh
from trainmark.launchers.signals import SIGNALS, Pause
from trainmark.machine import linux
from trainmark.spec.base import Spec
from trainmark.spec.watch import WatchSpec

Listener = Callable[[Event], None]

_GRACE_SECONDS = 3.5
_POLL_SECONDS = 0.1
_STDERR_CHARACTERS = 2000


def announce(listen: Listener, text: str) -> None:
    """Progress that is the launcher's own."""
    listen({"event": "progress", "repeat": 0, "text": text, "done": None, "total": None})


def run_agent(
    spec: Spec, repeat: int, listen: Listener, stop: threading.Event | None = None
) -> None:
    """Pass on every event of one process. However this ends, no worker is left running.

    `stop` is Ctrl-C for a thread that cannot get one.
    """
    Link(spec, repeat, listen).run(stop)


class Link:
    def __init__(
        self, spec: Spec, repeat: int, listen: Listener, meet: Callable[[Event], Any] | None = None
    ) -> None:
        """`meet` answers the questions by which the hosts of a job find each other."""
        self._spec, self._repeat, self._listen, self._meet = spec, repeat, listen, meet
        self._host = (
            spec.host[getattr(spec, "host_rank", 0) % len(spec.host)] if spec.host else None
        )
        self._lines: queue.SimpleQueue[str | Pause | None] = queue.SimpleQueue()  # None hangs up
        self._heard_all = threading.Event()
        self._interrupted = False
        self._errors: list[BaseException] = []
        self._reached = self._said_goodbye = self._inside = self._has_order = False
        self._order: dict[str, Any] = {
            "benchmark": spec.benchmark,
            "options": spec.to_options() | {"ssh_option": []},
            "repeat": repeat,
            "meets": meet is not None,
            "trainmark": trainmark_facts(),
            "seconds_left": spec.rental_ends and spec.rental_ends - time.time(),
        }
        self._luggage = None
        if spec.host or spec.image:
            from trainmark.agent.staging import Luggage

            self._luggage = Luggage(spec)

    def run(self, stop: threading.Event | None) -> None:
        command = [sys.executable, boot.__file__, "agent"]
        if self._host:
            command = ssh.ssh_command(self._host, self._spec.ssh_option)
            self._lines.put(self._script())
        with (
            SIGNALS.deferred(),
            _lending_input(self._spec) as lent,
            tempfile.TemporaryFile("w+", errors="replace") as stderr,
            _started(command, stderr, lent) as agent,
        ):
            self._order["standard_input"], self._stderr = lent, stderr
            self._converse(agent, stop or threading.Event())
            if not self._said_goodbye:
                code = agent.wait()
                stderr.seek(0)
                message = self._why(code, stderr.read()[-_STDERR_CHARACTERS:].strip())
                self._say(event="failure", status="failed", message=message.strip())

    def _why(self, code: int, stderr_text: str) -> str:
        if not self._host:
            return f"The agent ended with status {code}.\n{stderr_text}"
        stderr_text = ssh.explained(stderr_text, self._spec.ssh_option)
        if self._reached:
            return f"Lost {self._host}: ssh ended with status {code}.\n{stderr_text}"
        if code == -signal.SIGKILL:
            seconds = ssh.timeout(self._spec.ssh_option)
            advice = "--ssh-option ConnectTimeout=SECONDS waits longer."
            return f"{self._host} did not answer within {seconds:g} s. {advice}\n{stderr_text}"
        return f"Cannot {'reach' if code == 255 else 'start on'} {self._host}: {stderr_text}"

    def _say(self, **event: Any) -> None:
        self._listen(event | {"repeat": self._repeat})

    def _converse(self, agent: "subprocess.Popen[bytes]", stop: threading.Event) -> None:
        # On threads, so that Ctrl-C cannot land in the middle of storing an event.
        for task in (self._speak, self._hear):
            threading.Thread(target=task, args=[agent], daemon=True).start()
        SIGNALS.links.append(self._lines.put)
        try:
            try:
                self._wait(stop)
            except BaseException:  # as from a script's own signal handler
                self._wait(None)
                raise
        finally:
            SIGNALS.links.remove(self._lines.put)
            self._hang_up(agent)
        if self._errors:
            raise self._errors[0]
        if self._interrupted:
            raise KeyboardInterrupt

    def _wait(self, stop: threading.Event | None) -> None:
        """After an interruption too, for as long as the agent needs. No `stop` is a set one."""
        timeout = ssh.timeout(self._spec.ssh_option)  # counted down, so a pause uses none
        while not self._heard_all.wait(_POLL_SECONDS):
            if not self._interrupted and (SIGNALS.first or not stop or stop.is_set()):
                self._interrupted = True
                if not self._has_order:
                    return
                is_ctrl_c = SIGNALS.first in (None, signal.SIGINT)
                self._lines.put(protocol.INTERRUPT if is_ctrl_c else protocol.TERMINATE)
            timeout -= _POLL_SECONDS
            if SIGNALS.must_kill or (self._host and not self._reached and timeout < 0):
                return

    def _hang_up(self, agent: "subprocess.Popen[bytes]") -> None:
        if self._has_order and not self._heard_all.is_set():
            self._lines.put(protocol.KILL)
        self._lines.put(None)
        try:
            if self._reached or self._heard_all.is_set():
                self._heard_all.wait(_GRACE_SECONDS)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    agent.wait(0 if self._said_goodbye else 1)
        finally:
            numbers = [signal.SIGKILL]
            if isinstance(self._spec, WatchSpec) and not self._host and self._heard_all.is_set():
                # The group is the user's work: left running on purpose, or by a killed agent.
                numbers = [] if self._said_goodbye else [signal.SIGTERM, signal.SIGCONT]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.killpg(agent.pid, number)
            agent.kill()

    def _speak(self, agent: "subprocess.Popen[bytes]") -> None:
        assert agent.stdin
        with contextlib.suppress(BrokenPipeError, ValueError), agent.stdin as pipe:

            def write(line: str) -> None:
                pipe.write(os.fsencode(line + "\n"))
                pipe.flush()

            while True:
                try:
                    line = self._lines.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    line = ""
                if line is None:
                    return
                if isinstance(line, Pause):
                    # Until it is reached, a shell reads our lines; and nothing runs yet.
                    before, after = (protocol.PAUSE, protocol.RESUME) if self._reached else ("", "")
                    write(before)
                    line.sent.set()
                    line.over.wait()
                    line = after
                write(line)

    def _hear(self, agent: "subprocess.Popen[bytes]") -> None:
        assert agent.stdout
        try:
            for message in map(json.loads, marked_lines(agent.stdout)):
                if self._host and not self._reached:
                    self._stderr.seek(0)
                    self._stderr.truncate()  # a banner explains no later failure
                self._reached = True
                if "event" in message:
                    for event in self._luggage.unpacked(message) if self._luggage else [message]:
                        self._listen(event)
                elif message["ask"] == "goodbye":  # a profile's background job may keep ssh open
                    self._said_goodbye = True
                    break
                else:
                    is_order = message["ask"] == "order"
                    self._lines.put(json.dumps(self._answer(message)))
                    self._has_order |= is_order
        except BaseException as error:
            self._errors.append(error)
            self._lines.put(None)
            with contextlib.suppress(ValueError):
                for line in marked_lines(agent.stdout):  # or it could not write its last words
                    if line == GOODBYE.encode():
                        break
        self._heard_all.set()

    def _script(self) -> str:
        from trainmark.agent.bundles import bootstrap_script

        return bootstrap_script(self._spec.python)

    def _answer(self, question: Event) -> Any:
        match question.pop("ask"):
            case "script":  # for a container
                self._inside = True
                return self._script()
            case "parcels":
                from trainmark.agent.bundles import Platform, bundles_for

                is_outside = isinstance(self._spec, WatchSpec) or (
                    self._spec.image and not self._inside
                )
                self._parcels = bundles_for(Platform(**question), with_uv=not is_outside)
                return list(self._parcels)
            case "parcel":
                self._say(event="progress", text="Sending trainmark", done=None, total=None)
                return base64.b64encode(self._parcels[question["name"]]()).decode()
            case "order" if self._luggage:
                from trainmark.agent.image_tags import tag_hint

                likely = self._spec.image and tag_hint(self._spec.image).framework
                return self._luggage.added_to(self._order | {"likely_framework": likely})
            case "order":
                return self._order
            case _:
                assert self._meet
                return self._meet(question)


def _started(command: list[str], stderr: Any, lent: int | None) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches us alone and we end it in order."""
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=linux.given_environment(),
            pass_fds=[] if lent is None else [lent],
            start_new_session=True,
        )
    except FileNotFoundError:
        raise UsageError(f"Cannot find {command[0]}. Install it, or add it to PATH.") from None


@contextlib.contextmanager
def _lending_input(spec: Spec) -> Iterator[int | None]:
    """Our standard input under another number, since the agent's own is this link."""
    if not isinstance(spec, WatchSpec) or spec.host or sys.__stdin__ is None:
        yield None
        return
    descriptor = os.dup(sys.__stdin__.fileno())
    try:
        yield descriptor
    finally:
        os.close(descriptor)
