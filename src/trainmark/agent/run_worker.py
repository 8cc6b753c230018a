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
from typing import TYPE_CHECKING

from trainmark.agent import boot
from trainmark.agent.child import Child, in_threads, wants_gpu
from trainmark.agent.environments import own_uv, worker_python
from trainmark.agent.placement import added_variables, place
from trainmark.agent.processes import kill_descendants
from trainmark.agent.rendezvous import agreed_rendezvous, interface_variables
from trainmark.agent.turns import TurnKeeper
from trainmark.agent.watchdog import GracefulStop
from trainmark.core import pauses, secrets
from trainmark.core.events import (
    CanSave,
    Done,
    Event,
    Facts,
    Failure,
    Output,
    Ranks,
    decode,
)
from trainmark.core.result import Machine, Settings, Software, Source
from trainmark.core.serialization import to_json
from trainmark.core.source import code_digest
from trainmark.core.turns import TurnEnded
from trainmark.frameworks import GPU_EXPECTED_VARIABLE
from trainmark.machine.limits import allowed_cpus, usable_cores
from trainmark.machine.packages import UV_VARIABLE
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.plan import Plan
from trainmark.worker import WorkerRequest, exit_status

if TYPE_CHECKING:
    from trainmark.agent.main import Agent

_TAIL_CHARACTERS = 1500
# The others are passed on as they came, since decoding them would take time from the benchmark.
_DECODED = {each.kind for each in (Facts, Ranks, CanSave, TurnEnded, Failure, Done)}


def run_worker(agent: "Agent", plan: Plan, folder: Path | None) -> None:
    spec, report = agent.spec, agent.report
    file = Path((plan.paths.model or "").rpartition(":")[0]).expanduser()
    if file.suffix == ".py":
        report.emit(Facts(source=Source(model_file=code_digest([(folder or Path()) / file]))))
    os.environ[UV_VARIABLE] = own_uv()
    on_gpu = wants_gpu(spec, agent.machine)
    python = worker_python(spec, plan, on_gpu, report)
    with contextlib.ExitStack() as stack:
        if len(plan.hosts) > 1:
            report.progress("Waiting for the other hosts")
            agreeing = agreed_rendezvous(plan, lambda value: agent.ask("exchange", value=value))
            plan = dataclasses.replace(plan, rendezvous=stack.enter_context(agreeing))
        plan, environment = _place(agent, plan, on_gpu)
        child = Child(agent, plan, environment)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainmark-"))
        WorkerProcess(agent, plan, child, python, folder, scratch).supervise()


def _place(agent: "Agent", plan: Plan, on_gpu: bool) -> tuple[Plan, dict[str, str]]:
    """The Plan with this host's devices, and the worker's environment."""
    spec, report = agent.spec, agent.report
    inherited = {**os.environ, **spec.env}
    added: dict[str, str] = {}
    if isinstance(spec, DistributedSpec):
        plan, added, chosen = place(spec, plan, on_gpu, agent.machine, inherited)
        report.emit(Facts(machine=Machine(devices_chosen=chosen)))
        if plan.device_index is None:  # it may have been freed from mpirun's binding
            cores = Machine(cpu_affinity=len(allowed_cpus()), usable_cores=usable_cores())
            report.emit(Facts(machine=cores))
        if plan.is_distributed(spec):
            added |= interface_variables(plan, inherited)
    added |= added_variables(spec, plan, inherited, on_gpu)
    environment = inherited | added
    software = Software(environment=secrets.recorded(environment))
    report.emit(Facts(settings=Settings(environment=added), software=software))
    environment |= {GPU_EXPECTED_VARIABLE: "1" if on_gpu else "", "PYTHONUNBUFFERED": "1"}
    if spec.python and not plan.paths.requirements:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # that environment is not ours to change
    return plan, environment


class WorkerProcess:
    def __init__(
        self,
        agent: "Agent",
        plan: Plan,
        child: Child,
        python: str,
        folder: Path | None,
        scratch: str,
    ) -> None:
        self._agent, self._child, self._watchdog = agent, child, agent.watchdog
        child.target.gpus = []
        self._reported_end, self._tail = False, ""
        self._savers: list[int] = []
        # One for the worker and one for each rank that it forks, or their lines would mingle.
        pipes = [os.pipe() for _ in range(1 + len(plan.local_ranks(agent.spec)))]
        self._channels, theirs = zip(*pipes, strict=True)
        order = agent.request.turn_order
        looping = plan.devices if plan.is_distributed(agent.spec) else 1
        self._turns = order and TurnKeeper(agent, order, child, looping)
        request = WorkerRequest(
            benchmark=agent.request.benchmark,
            options=agent.request.options,
            plan=plan,
            repeat=agent.request.repeat,
            scratch=scratch,
            channels=theirs,
            pauses=pauses.create(),
            turns=self._turns.descriptor if self._turns else None,
        )
        self._process = child.start(
            [python, boot.__file__, "worker"],
            cwd=folder,
            pass_fds=request.descriptors,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for descriptor in theirs:
            os.close(descriptor)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(to_json(request)).encode())

    def supervise(self) -> None:
        """Forward everything until the worker ends, then report its end."""
        tasks: list[Callable[[], None]] = [
            self._forward_output,
            *(partial(self._forward_events, each) for each in self._channels),
        ]
        threads = in_threads(tasks)
        code, failure = self._child.wait(), self._watchdog.failure
        self._watchdog.graceful = None
        kill_descendants()  # they hold the pipes open
        for thread in threads:
            thread.join(5)
        if code or not self._reported_end:
            failure = failure or exit_status.of_exit(code, "The worker")
            if failure.status != "interrupted" and (tail := self._tail.strip()):
                failure = Failure(failure.status, f"{failure.message} Its last output:\n{tail}")
            self._agent.report.emit(failure)
        self._child.finish()

    def _forward_events(self, channel: int) -> None:
        with os.fdopen(channel) as lines:
            for line in lines:
                if not line.endswith("\n"):  # a kill can cut the last one short
                    return
                self._watchdog.progress.heard()
                kind = line.split('"', 4)[3]  # `event` is a line's first key
                event = decode(json.loads(line)) if kind in _DECODED else None
                if channel == self._channels[0]:
                    self._reported_end = isinstance(event, Done | Failure)
                if event:
                    self._handle(event)
                else:
                    self._agent.writer.write_line(line)

    def _handle(self, event: Event) -> None:
        match event:
            case CanSave(pid):
                self._savers += [pid] if pid else []
                stop = GracefulStop(self._ask_to_save, "a checkpoint to be saved", 0)
                self._watchdog.graceful = stop
                return
            case TurnEnded() if self._turns:
                self._turns.on_turn_ended(event)
                return
            case Failure("interrupted") if failure := self._watchdog.failure:
                # A worker that we asked to save does not know why.
                event = dataclasses.replace(event, status=failure.status, message=failure.message)
            case Facts(machine=Machine(gpu=gpu)) if gpu:
                self._monitor_gpus([gpu.uuid])
            case Ranks(ranks):
                self._monitor_gpus([rank.gpu for rank in ranks if rank.host == platform.node()])
        self._agent.writer(event)

    def _monitor_gpus(self, uuids: list[str | None]) -> None:
        target = self._child.target
        target.gpus = list(dict.fromkeys(filter(None, [*(target.gpus or []), *uuids])))

    def _ask_to_save(self, _: signal.Signals) -> None:
        for pid in self._savers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _forward_output(self) -> None:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        chunks = iter(lambda: os.read(descriptor, 2**16), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "replace"):
            self._tail += text
            if len(self._tail) > _TAIL_CHARACTERS:  # between words, so that no secret is cut in two
                self._tail = re.sub(r"^\S*", "", self._tail[-_TAIL_CHARACTERS:])
            self._agent.report.emit(Output("worker", text))
