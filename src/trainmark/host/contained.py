"""A benchmark in an image: a second agent runs inside, and this one passes its lines on."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.base import Spec
from trainmark.host import wire
from trainmark.host.child import in_threads
from trainmark.host.containers import Container
from trainmark.host.engines import Mount
from trainmark.host.luggage import on_this_host
from trainmark.host.watchdog import GracefulStop, Watchdog

_ORDER_WANTED = json.dumps({"ask": "order"})
_TIDYING_SECONDS = 1.5  # the inner agent sees for itself that the launcher has gone


def see_out_container(
    spec: Spec, container: Container, order: dict[str, Any], watchdog: Watchdog, report: Reporter
) -> None:
    paths, mounts = _shared_paths(spec)
    order = order | {"inside": True, "options": order["options"] | paths}
    network = ["--network=host"] * (getattr(spec, "hosts_count", 1) > 1)
    report.progress(f"Starting {spec.image}")
    report.forward(json.dumps({"ask": "script"}))
    script = watchdog.next_answer()
    with tempfile.TemporaryFile("w+", errors="replace") as complaints:
        client = subprocess.Popen(
            container.command(mounts=mounts, more=network),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
        )
        assert client.stdin
        assert client.stdout
        inward = _Inward(client.stdin, watchdog, script)
        for line in map(bytes.decode, wire.marked_lines(client.stdout)):
            if line == wire.GOODBYE:
                return
            if line == _ORDER_WANTED:
                inward.hand_over(order)
            else:
                report.forward(line)
        code = client.wait()
        complaints.seek(0)
        if (complaint := complaints.read()).strip().endswith(wire.NO_PYTHON):
            raise UsageError(f"{spec.image}: {wire.NO_PYTHON} `trainmark watch` works with any.")
        raise container.failure(code, complaint)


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
            self.say(wire.INTERRUPT if number == signal.SIGINT else wire.TERMINATE)

        self._watchdog.running.wait()
        self._watchdog.pause = lambda paused: self.say(wire.PAUSE if paused else wire.RESUME)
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
        while not self._hung_up.wait(wire.HEARTBEAT_SECONDS):
            self.say("")
