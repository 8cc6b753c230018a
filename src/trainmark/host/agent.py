"""The agent: starts a worker, forwards its events, and says how it ended.

Standard input brings the order as one JSON line, then heartbeats. Standard output takes events.
"""

import codecs
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uv

from trainmark.core import secrets
from trainmark.core.errors import UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.specs import make_spec
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.frameworks import GPU_EXPECTED_VARIABLE
from trainmark.host import endings, linux
from trainmark.host.devices import place
from trainmark.host.interpreters import worker_python
from trainmark.host.network import interface_variables
from trainmark.host.variables import added_variables
from trainmark.host.watchdog import Watchdog, kill_descendants
from trainmark.machine.facts import machine_facts, trainmark_facts
from trainmark.machine.nvml import offers_gpu
from trainmark.machine.private_packages import UV_VARIABLE

BOOT = Path(__file__).with_name("boot.py")

_TAIL_CHARACTERS = 1500


def main() -> None:
    linux.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    order = json.loads(sys.stdin.readline())
    spec = make_spec(order["benchmark"], order["options"])
    report, watchdog = Reporter(sys.stdout, order["repeat"], rank=None), Watchdog(spec)
    try:
        spec, python, environment = _prepare(spec, report)
        ranks = spec.local_ranks if isinstance(spec, DistributedSpec) and spec.needs_team else []
        with tempfile.TemporaryDirectory(prefix="trainmark-") as scratch:
            order |= {"options": spec.to_options(), "scratch": scratch}
            Worker(python, environment, order, 1 + len(ranks), watchdog, report).see_out()
    except UsageError as error:
        status, message = watchdog.verdict or (REFUSED, str(error))
        report.emit("failure", status=status, message=message)
    finally:
        kill_descendants()


def _prepare(spec: Spec, report: Reporter) -> tuple[Spec, str, dict[str, str]]:
    machine = machine_facts()
    report.emit("facts", machine=machine, software=trainmark_facts())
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
        environment: dict[str, str],
        order: dict[str, Any],
        channels: int,
        watchdog: Watchdog,
        report: Reporter,
    ) -> None:
        self._watchdog, self._report = watchdog, report
        self._said_goodbye, self._tail = False, ""
        # One for the worker and one for each rank that it forks, or their lines would mingle.
        self._channels, theirs = zip(*(os.pipe() for _ in range(channels)), strict=True)
        report.emit("start")
        self._process = subprocess.Popen(
            [python, str(BOOT), "worker"],
            env=environment,
            pass_fds=theirs,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for descriptor in theirs:
            os.close(descriptor)
        watchdog.watch_worker(self._process.pid)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(order | {"channels": theirs}).encode())

    def see_out(self) -> None:
        """Forward everything until the worker ends, then report its end."""
        tasks: list[Callable[[], None]] = [
            self._forward_log,
            *(partial(self._forward_events, each) for each in self._channels),
        ]
        threads = [threading.Thread(target=task, daemon=True) for task in tasks]
        for thread in threads:
            thread.start()
        _, status, usage = os.wait4(self._process.pid, 0)
        self._watchdog.forget_worker()
        verdict, code = self._watchdog.verdict, os.waitstatus_to_exitcode(status)
        kill_descendants()  # they hold the pipes open
        for thread in threads:
            thread.join(5)
        if code or not self._said_goodbye:
            name, message = verdict or endings.of_exit(code, "The worker")
            if name != "interrupted" and self._tail.strip():
                message += f" Its last output:\n{self._tail.strip()}"
            self._report.emit("failure", status=name, message=message)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self._report.emit("exit", peak_memory=peak, cpu_time=usage.ru_utime + usage.ru_stime)

    def _forward_events(self, channel: int) -> None:
        with os.fdopen(channel) as lines:
            for line in lines:
                if line.endswith("\n"):  # a kill can cut the last one short
                    self._watchdog.last_progress = time.monotonic()
                    if channel == self._channels[0]:  # `event` is a line's first key
                        self._said_goodbye = line.split('"', 4)[3] in ("done", "failure")
                    self._report.forward(line)

    def _forward_log(self) -> None:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        chunks = iter(lambda: os.read(descriptor, 2**16), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "replace"):
            self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
            self._report.emit("log", text=text)
