"""Starts the observer that monitors this very process."""

import contextlib
import json
import os
import subprocess
import sys

from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Event
from trainmark.core.specs.watch import BlockSpec
from trainmark.host import boot


class Observer:
    def __init__(self, spec: BlockSpec) -> None:
        """Returns once the monitors run."""
        self._events: list[Event] = []
        order = {"options": spec.to_options(), "pid": os.getpid()}
        shared = pauses.create()
        self._process = subprocess.Popen(
            [sys.executable, boot.__file__, "observer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            pass_fds=[shared],
            start_new_session=True,  # so that Ctrl-C and Ctrl-Z spare it
        )
        try:
            self._say(json.dumps(order | {"pauses": shared}))
            self._hear(until="start")
            if self._events and self._events[-1]["event"] == "failure":
                raise UsageError(self._events[-1]["message"])
        except BaseException:
            self._close()
            raise

    def finish(self) -> list[Event]:
        try:
            self._say("stop")
            self._hear()
            self._process.wait()
        finally:
            self._close()
        if code := self._process.returncode:
            text = f"The monitors' process ended with status {code}, and their series are lost."
            self._events.append({"event": "note", "text": text, "repeat": 0})
        return [event for event in self._events if event["event"] != "start"]

    def _say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def _hear(self, until: str | None = None) -> None:
        assert self._process.stdout
        while (line := self._process.stdout.readline()).endswith("\n"):
            self._events.append(json.loads(line))
            if self._events[-1]["event"] == until:
                return

    def _close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        pauses.record(False)
