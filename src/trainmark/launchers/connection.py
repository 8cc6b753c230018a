"""The launcher's end of the connection to one agent."""

import base64
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

from trainmark.agent import protocol
from trainmark.agent.request import RunRequest
from trainmark.agent.staging import Staging
from trainmark.core.errors import UsageError
from trainmark.core.events import Failure, Listener, Progress, decode
from trainmark.core.heartbeats import Hold, LineSender
from trainmark.core.serialization import to_json
from trainmark.launchers.base import Launcher
from trainmark.launchers.signals import SIGNALS
from trainmark.machine import linux

_GRACE_SECONDS = 3.5
_POLL_SECONDS = 0.1
_STDERR_CHARACTERS = 2000


class Connection:
    def __init__(
        self,
        launcher: Launcher,
        request: RunRequest,
        listener: Listener,
        exchange: Callable[[Any], Any] | None = None,
        next_turn: Callable[[Any], Any] | None = None,
    ) -> None:
        """`exchange` gives this host's value to a job's other hosts, and returns everyone's.

        `next_turn` takes its request for a turn, and returns once it has one.
        """
        self._next_turn = next_turn
        self._launcher, self._listener, self._exchange = launcher, listener, exchange
        self._has_image = bool(request.options["image"])
        self._staging = None
        if launcher.is_remote or self._has_image:
            self._staging = Staging(request.plan.paths)
            request = self._staging.add_files(request)
        plan = dataclasses.replace(request.plan, ssh_options=())  # they may hold secrets
        self._request = dataclasses.replace(request, plan=plan)
        self._closed = threading.Event()  # the agent has no more to say
        self._errors: list[BaseException] = []
        self._is_connected = self._has_request = self._is_in_container = False
        self._is_interrupted = self._said_goodbye = False

    def run(self, stop: threading.Event | None) -> None:
        with (
            SIGNALS.deferred(),
            tempfile.TemporaryFile("w+", errors="replace") as stderr,
            self._start(stderr) as agent,
        ):
            self._supervise(agent, stderr, stop or threading.Event())
            if not self._said_goodbye:
                status = agent.wait()
                stderr.seek(0)
                text = stderr.read()[-_STDERR_CHARACTERS:].strip()
                cause = self._launcher.explain_exit(status, text, self._is_connected).strip()
                host, repeat = self._launcher.host, self._request.repeat
                self._listener(Failure("failed", cause, repeat=repeat, host=host))

    def _start(self, stderr: IO[str]) -> "subprocess.Popen[bytes]":
        """In a session of its own, so that Ctrl-C reaches us alone and we end it in order."""
        command, lent = self._launcher.command(), self._request.standard_input
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=checkout.directory if (checkout := self._request.plan.checkout) else None,
                env=linux.given_environment(),
                pass_fds=[] if lent is None else [lent],
                start_new_session=True,
            )
        except FileNotFoundError:
            raise UsageError(f"Cannot find {command[0]}. Install it, or add it to PATH.") from None

    def _supervise(
        self, agent: "subprocess.Popen[bytes]", stderr: IO[str], stop: threading.Event
    ) -> None:
        assert agent.stdin
        self._sender = LineSender(agent.stdin)
        if self._launcher.is_remote:
            self._sender.send(self._bootstrap_script())
        # On a thread, so that Ctrl-C cannot land in the middle of storing an event.
        threading.Thread(target=self._read_loop, args=[agent.stdout, stderr], daemon=True).start()
        SIGNALS.on_pause.append(self._pause)
        try:
            try:
                self._wait(stop)
            except BaseException:  # as from a script's own signal handler
                self._wait(None)
                raise
        finally:
            SIGNALS.on_pause.remove(self._pause)
            self._close(agent)
        if self._errors:
            raise self._errors[0]
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _pause(self, hold: Hold) -> None:
        # Until it is connected, a shell reads our lines; and nothing runs yet.
        lines = [protocol.PAUSE, hold, protocol.RESUME] if self._is_connected else [hold]
        for line in lines:
            self._sender.send(line)  # type: ignore[arg-type]

    def _wait(self, stop: threading.Event | None) -> None:
        """After an interruption too, for as long as the agent needs. No `stop` is a set one."""
        timeout = self._launcher.connect_timeout  # counted down, so that a pause uses none of it
        while not self._closed.wait(_POLL_SECONDS):
            if not self._is_interrupted and (SIGNALS.first or not stop or stop.is_set()):
                self._is_interrupted = True
                if not self._has_request:
                    return
                is_ctrl_c = SIGNALS.first in (None, signal.SIGINT)
                self._sender.send(protocol.INTERRUPT if is_ctrl_c else protocol.TERMINATE)
            timeout -= _POLL_SECONDS
            if SIGNALS.must_kill or (not self._is_connected and timeout < 0):
                return

    def _close(self, agent: "subprocess.Popen[bytes]") -> None:
        if self._has_request and not self._closed.is_set():
            self._sender.send(protocol.KILL)
        self._sender.close()
        try:
            if self._is_connected or self._closed.is_set():
                self._closed.wait(_GRACE_SECONDS)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    agent.wait(0 if self._said_goodbye else 1)
        finally:
            numbers = [signal.SIGKILL]
            is_users = self._request.runs_user_program and not self._launcher.is_remote
            if is_users and self._closed.is_set():
                # The group is the user's work: left running on purpose, or by a killed agent.
                numbers = [] if self._said_goodbye else [signal.SIGTERM, signal.SIGCONT]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.killpg(agent.pid, number)
            agent.kill()

    def _read_loop(self, stdout: IO[bytes], stderr: IO[str]) -> None:
        try:
            for message in map(json.loads, protocol.marked_lines(stdout)):
                if self._launcher.is_remote and not self._is_connected:
                    stderr.seek(0)
                    stderr.truncate()  # a login's banner explains no later failure
                self._is_connected = True
                if "event" in message:
                    self._pass_on(message)
                elif (question := message.pop("ask")) == "goodbye":
                    self._said_goodbye = True  # a profile's background job may keep ssh open
                    break
                else:
                    self._sender.send(json.dumps(self._answer(question, message)))
                    self._has_request |= question == "request"
        except BaseException as error:
            self._errors.append(error)
            self._sender.close()
            with contextlib.suppress(ValueError):
                for line in protocol.marked_lines(stdout):  # or it could not finish writing
                    if line == protocol.GOODBYE.encode():
                        break
        self._closed.set()

    def _pass_on(self, message: dict[str, Any]) -> None:
        event = decode(message)
        if event := event and (self._staging.receive(event) if self._staging else event):
            self._listener(event)

    def _bootstrap_script(self) -> str:
        from trainmark.agent.bundles import bootstrap_script  # local runs start sooner without

        return bootstrap_script(self._request.options["python"])

    def _answer(self, question: str, details: dict[str, Any]) -> Any:
        match question:
            case "request":
                return to_json(self._request)
            case "script":  # for a container
                self._is_in_container = True
                return self._bootstrap_script()
            case "bundles":
                from trainmark.agent.bundles import Platform, bundles_for

                starts_worker = self._is_in_container or not self._has_image
                with_uv = starts_worker and not self._request.runs_user_program
                self._bundles = bundles_for(Platform(**details), with_uv)
                return list(self._bundles)
            case "bundle":
                self._listener(Progress("Sending trainmark", repeat=self._request.repeat))
                return base64.b64encode(self._bundles[details["name"]]()).decode()
            case "turn":
                assert self._next_turn
                return self._next_turn(details["value"])
            case _:
                assert self._exchange
                return self._exchange(details["value"])
