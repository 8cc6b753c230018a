"""The agent's part in a benchmark: it prepares a worker, starts it, and forwards its events."""

import codecs
import contextlib
import dataclasses
import json
import os
import platform
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainmark.agent.child import Child, in_threads, wants_gpu
from trainmark.agent.environments import own_uv, worker_python
from trainmark.agent.placement import added_variables, place
from trainmark.agent.processes import kill_descendants
from trainmark.agent.rendezvous import agreed_rendezvous, interface_variables
from trainmark.agent.watchdog import GracefulStop, Watchdog
from trainmark.core import pauses, secrets
from trainmark.core.events import Event, Reporter, encode
from trainmark.frameworks import GPU_EXPECTED_VARIABLE
from trainmark.machine.limits import allowed_cpus, usable_cores
from trainmark.machine.packages import UV_VARIABLE
from trainmark.spec.base import Spec
from trainmark.spec.distributed import DistributedSpec
from trainmark.worker import exit_status

BOOT = Path(__file__).with_name("boot.py")

_TAIL_CHARACTERS = 1500


def run_worker(
    spec: Spec, machine: dict[str, Any], order: dict[str, Any], watchdog: Watchdog, report: Reporter
) -> None:
    def exchange(value: Any) -> Any:
        report.forward(json.dumps({"ask": "exchange", "value": value}))
        return watchdog.next_answer()

    os.environ[UV_VARIABLE] = own_uv()
    on_gpu = wants_gpu(spec, machine)
    python = worker_python(spec, on_gpu, report)
    with contextlib.ExitStack() as stack:
        if isinstance(spec, DistributedSpec) and order["meets"]:
            report.progress("Waiting for the other hosts")
            rendezvous = stack.enter_context(agreed_rendezvous(spec, exchange))
            spec = dataclasses.replace(spec, rendezvous=rendezvous)
        spec, environment = _prepare(spec, on_gpu, machine, report)
        ranks = (
            spec.local_ranks if isinstance(spec, DistributedSpec) and spec.is_distributed else []
        )
        child = Child(spec, environment, watchdog, report)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainmark-"))
        order = order | {"options": spec.to_options(), "scratch": scratch}
        Worker(python, child, order, 1 + len(ranks), watchdog, report).supervise()


def _prepare(
    spec: Spec, on_gpu: bool, machine: dict[str, Any], report: Reporter
) -> tuple[Spec, dict[str, str]]:
    inherited = {**os.environ, **spec.env}
    added: dict[str, str] = {}
    if isinstance(spec, DistributedSpec):
        spec, added, turns = place(spec, on_gpu, machine, inherited)
        cores = {"cpu_affinity": len(allowed_cpus()), "usable_cores": usable_cores()}
        is_whole = spec.device_index is None  # and may have been freed from mpirun's binding
        report.emit("facts", machine={"devices_chosen": turns} | (cores if is_whole else {}))
        if spec.is_distributed:
            added |= interface_variables(spec, inherited)
    added |= added_variables(spec, inherited, on_gpu)
    environment = inherited | added
    software = {"environment": secrets.recorded(environment)}
    report.emit("facts", settings={"environment": added}, software=software)
    environment |= {GPU_EXPECTED_VARIABLE: "1" if on_gpu else "", "PYTHONUNBUFFERED": "1"}
    if spec.python and not spec.with_:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # that environment is not ours to change
    return spec, environment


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
        self._savers: list[int] = []
        # One for the worker and one for each rank that it forks, or their lines would mingle.
        self._channels, theirs = zip(*(os.pipe() for _ in range(channels)), strict=True)
        self._process = child.start(
            [python, str(BOOT), "worker"],
            cwd=order["folder"],
            pass_fds=[*theirs, order["pauses"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for descriptor in theirs:
            os.close(descriptor)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(order | {"channels": theirs}).encode())

    def supervise(self) -> None:
        """Forward everything until the worker ends, then report its end."""
        tasks: list[Callable[[], None]] = [
            self._forward_log,
            *(partial(self._forward_events, each) for each in self._channels),
        ]
        threads = in_threads(tasks)
        code, verdict = self._child.wait(), self._watchdog.verdict
        self._watchdog.graceful = None
        kill_descendants()  # they hold the pipes open
        for thread in threads:
            thread.join(5)
        if code or not self._said_goodbye:
            name, message = verdict or exit_status.of_exit(code, "The worker")
            if name != "interrupted" and self._tail.strip():
                message += f" Its last output:\n{self._tail.strip()}"
            self._report.emit("failure", status=name, message=message)
        self._child.finish()

    def _forward_events(self, channel: int) -> None:
        with os.fdopen(channel) as lines:
            for line in lines:
                if line.endswith("\n"):  # a kill can cut the last one short
                    self._watchdog.last_progress = pauses.clock()
                    kind = line.split('"', 4)[3]  # `event` is a line's first key
                    if channel == self._channels[0]:
                        self._said_goodbye = kind in ("done", "failure")
                    if kind in ("facts", "ranks"):
                        self._learn_gpus(json.loads(line))
                    if kind == "can_save":
                        self._allow_saving(json.loads(line)["pid"])
                    elif kind == "failure":
                        self._forward_failure(json.loads(line))
                    else:
                        self._report.forward(line)

    def _allow_saving(self, pid: int | None) -> None:
        self._savers += [pid] if pid else []
        self._watchdog.graceful = GracefulStop(self._ask_to_save, "a checkpoint to be saved", 0)

    def _ask_to_save(self, _: signal.Signals) -> None:
        for pid in self._savers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _forward_failure(self, event: Event) -> None:
        """A worker that we asked to save does not know why."""
        if event["status"] == "interrupted" and self._watchdog.verdict:
            event["status"], event["message"] = self._watchdog.verdict
        self._report.forward(encode(event))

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
            self._tail += text
            if len(self._tail) > _TAIL_CHARACTERS:  # between words, so that no secret is cut in two
                self._tail = re.sub(r"^\S*", "", self._tail[-_TAIL_CHARACTERS:])
            self._report.emit("log", text=text)
