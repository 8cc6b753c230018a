"""The agent's part in a benchmark: it prepares a worker, starts it, and forwards its events."""

import codecs
import contextlib
import json
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uv

from trainmark.core import secrets
from trainmark.core.events import Event, Reporter
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.frameworks import GPU_EXPECTED_VARIABLE
from trainmark.host import endings
from trainmark.host.child import Child, in_threads
from trainmark.host.devices import place
from trainmark.host.interpreters import worker_python
from trainmark.host.network import interface_variables
from trainmark.host.variables import added_variables
from trainmark.host.watchdog import Watchdog, kill_descendants
from trainmark.machine.nvml import offers_gpu
from trainmark.machine.private_packages import UV_VARIABLE

BOOT = Path(__file__).with_name("boot.py")

_TAIL_CHARACTERS = 1500


def see_out_worker(
    spec: Spec, machine: dict[str, Any], order: dict[str, Any], watchdog: Watchdog, report: Reporter
) -> None:
    spec, python, environment = _prepare(spec, machine, report)
    ranks = spec.local_ranks if isinstance(spec, DistributedSpec) and spec.needs_team else []
    child = Child(spec, environment, watchdog, report)
    with tempfile.TemporaryDirectory(prefix="trainmark-") as scratch:
        order = order | {"options": spec.to_options(), "scratch": scratch}
        Worker(python, child, order, 1 + len(ranks), watchdog, report).see_out()


def _prepare(
    spec: Spec, machine: dict[str, Any], report: Reporter
) -> tuple[Spec, str, dict[str, str]]:
    os.environ[UV_VARIABLE] = uv.find_uv_bin()
    inherited = {**os.environ, **spec.env}
    on_gpu = spec.device == "gpu" or (spec.device == "auto" and offers_gpu(machine, inherited))
    added: dict[str, str] = {}
    if isinstance(spec, DistributedSpec):
        on_gpu |= bool(spec.gpus)
        spec, added, turns = place(spec, on_gpu, machine, inherited)
        report.emit("facts", machine={"devices_chosen": turns})
        if spec.needs_team:
            added |= interface_variables(spec, inherited)
    added |= added_variables(spec, inherited, on_gpu)
    environment = inherited | added
    software = {"environment": secrets.recorded(environment)}
    report.emit("facts", settings={"environment": added}, software=software)
    environment |= {GPU_EXPECTED_VARIABLE: "1" if on_gpu else "", "PYTHONUNBUFFERED": "1"}
    if spec.python and not spec.with_:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # that environment is not ours to change
    return spec, worker_python(spec, on_gpu, report), environment


class Worker:
    def __init__(
        self,
        python: str,
        child: Child,
        order: dict[str, Any],
        channels: int,
        watchdog: Watchdog,
        report: Reporter,
    ) -> None:
        self._child, self._watchdog, self._report = child, watchdog, report
        child.target.gpus = []
        self._said_goodbye, self._tail = False, ""
        # One for the worker and one for each rank that it forks, or their lines would mingle.
        self._channels, theirs = zip(*(os.pipe() for _ in range(channels)), strict=True)
        self._process = child.start(
            [python, str(BOOT), "worker"],
            pass_fds=theirs,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for descriptor in theirs:
            os.close(descriptor)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(order | {"channels": theirs}).encode())

    def see_out(self) -> None:
        """Forward everything until the worker ends, then report its end."""
        tasks: list[Callable[[], None]] = [
            self._forward_log,
            *(partial(self._forward_events, each) for each in self._channels),
        ]
        threads = in_threads(tasks)
        code, verdict = self._child.wait(), self._watchdog.verdict
        kill_descendants()  # they hold the pipes open
        for thread in threads:
            thread.join(5)
        if code or not self._said_goodbye:
            name, message = verdict or endings.of_exit(code, "The worker")
            if name != "interrupted" and self._tail.strip():
                message += f" Its last output:\n{self._tail.strip()}"
            self._report.emit("failure", status=name, message=message)
        self._child.finish()

    def _forward_events(self, channel: int) -> None:
        with os.fdopen(channel) as lines:
            for line in lines:
                if line.endswith("\n"):  # a kill can cut the last one short
                    self._watchdog.last_progress = time.monotonic()
                    kind = line.split('"', 4)[3]  # `event` is a line's first key
                    if channel == self._channels[0]:
                        self._said_goodbye = kind in ("done", "failure")
                    if kind in ("facts", "ranks"):
                        self._learn_gpus(json.loads(line))
                    self._report.forward(line)

    def _learn_gpus(self, event: Event) -> None:
        target = self._child.target
        own = (event.get("machine", {}).get("gpu") or {}).get("uuid")
        ranks = [rank["gpu"] for rank in event.get("ranks", []) if rank["host"] == platform.node()]
        target.gpus = list(dict.fromkeys(filter(None, [*(target.gpus or []), own, *ranks])))

    def _forward_log(self) -> None:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        chunks = iter(lambda: os.read(descriptor, 2**16), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "replace"):
            self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
            self._report.emit("log", text=text)
