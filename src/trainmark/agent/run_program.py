"""The agent's part in `trainmark watch`: any program, run as a shell would have run it."""

import contextlib
import math
import os
import select
import signal
import subprocess
import threading
import time
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import psutil

from trainmark.agent import processes
from trainmark.agent.child import Child, in_threads
from trainmark.agent.watchdog import GracefulStop
from trainmark.core import pauses, secrets
from trainmark.core.errors import UsageError
from trainmark.core.events import Done, Facts, Output
from trainmark.core.reporter import Reporter
from trainmark.core.result import Software, Source
from trainmark.core.source import code_digest, scripts_in
from trainmark.machine import linux
from trainmark.spec.plan import Plan
from trainmark.spec.watch import WatchSpec
from trainmark.worker import exit_status

if TYPE_CHECKING:
    from trainmark.agent.main import Agent

_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 0.5  # a `tee` that the program leaves behind ends sooner
_IDLE_SECONDS = 20.0  # what uses no CPU time for this long is a daemon, and may never end


def report_script(spec: WatchSpec, report: Reporter) -> None:
    if digest := code_digest(scripts_in(spec.command)):
        report.emit(Facts(source=Source(script=digest)))


def run_program(agent: "Agent", spec: WatchSpec, plan: Plan) -> None:
    environment = linux.given_environment() | secrets.for_a_program(spec.env)
    standard_input = agent.request.standard_input
    agent.report.emit(Facts(software=Software(environment=secrets.recorded(environment))))
    child = Child(agent, plan, environment)
    try:
        process = child.start(
            spec.command,
            stdin=subprocess.DEVNULL if standard_input is None else standard_input,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        name = secrets.masked_command(spec.command)[0]
        raise UsageError(f"Cannot run {name!r}: {error.strerror}.") from None
    follow_program(agent, spec, Program(process, child))


class Program:
    """A watched program's processes."""

    leftovers_fate = "goes on, and its output is dropped"

    def __init__(self, process: "subprocess.Popen[bytes]", child: Child) -> None:
        self.process, self.child = process, child
        self.sessions: tuple[int, ...] = (os.getsid(0), process.pid)

    def wait(self) -> int:
        return self.child.wait()

    def living(self) -> list[psutil.Process]:
        return processes.descendants()

    def attached(self) -> list[psutil.Process]:
        """Those that a terminal's Ctrl-C would reach.

        One in a session of its own is meant to be spared, or gets signals from its parent, as
        torchrun's workers do.
        """
        return processes.in_sessions(self.living(), *self.sessions)

    def release(self) -> None:
        """We wait for none of them any longer."""


def follow_program(agent: "Agent", spec: WatchSpec, program: Program) -> None:
    watchdog, report = agent.watchdog, agent.report

    def ask(number: signal.Signals) -> None:
        processes.signal_each(program.attached(), number)

    watchdog.graceful = GracefulStop(ask, "the program to end", spec.grace_period)
    process = program.process
    assert process.stdout
    assert process.stderr
    pipes, leaving = {"stdout": process.stdout, "stderr": process.stderr}, threading.Event()
    threads = in_threads(partial(_forward, *each, leaving, report) for each in pipes.items())
    code, failure = program.wait(), watchdog.failure
    while failure and program.attached():  # a shell ends before its program has saved
        time.sleep(_POLL_SECONDS)
    watchdog.graceful = GracefulStop(ask, "what the program left running", spec.grace_period)
    watchdog.may_kill = bool(failure)
    program.child.finish(status=code)
    _wait_for_leftovers(agent, spec, program)
    program.release()
    watchdog.may_kill = False
    leaving.set()
    for thread in threads:
        thread.join()  # whoever reads our output may be slow, and none of it may be lost
    report.emit(failure or (exit_status.of_exit(code, "The program") if code else Done()))


def _wait_for_leftovers(agent: "Agent", spec: WatchSpec, program: Program) -> None:
    """Such as a checkpoint's upload. What outlasts the wait is left running, as by a shell."""
    watchdog, report = agent.watchdog, agent.report
    earlier, names, used = watchdog.failure, "", dict[int, float]()
    began = last_busy = pauses.clock()
    fate = "ends with the instance" if agent.request.plan.instance_group else program.leftovers_fate
    idle_limit = _IDLE_SECONDS if fate == Program.leftovers_fate else math.inf
    while left := program.living():
        now, before, used = pauses.clock(), used, _cpu_times(left)
        last_busy = last_busy if used == before else now
        is_over = now - began >= spec.grace_period or now - last_busy >= idle_limit
        if is_over or watchdog.failure != earlier:
            text = f"Stopped waiting for {_names(left)}, which the program left running: it {fate}."
            report.progress(text)
            report.note(text)
            return
        if not names and now - began > _NOTICE_SECONDS:
            names = _names(left)
            report.progress(
                f"The program left {names} running. Waiting up to {spec.grace_period:g} s; "
                + ("Ctrl-C again kills it." if earlier else "Ctrl-C stops waiting.")
            )
        time.sleep(_POLL_SECONDS)
    if names:
        report.note(f"The program left {names} running, for {pauses.clock() - began:,.0f} s more.")


def _cpu_times(left: list[psutil.Process]) -> dict[int, float]:
    found = {}
    for process in left:
        with contextlib.suppress(psutil.Error):
            found[process.pid] = sum(process.cpu_times())
    return found


def _names(left: list[psutil.Process]) -> str:
    """Without arguments, which may hold secrets."""
    names = []
    for process in left[:5]:
        with contextlib.suppress(psutil.Error):
            names.append(f"{process.name()} (pid {process.pid})")
    return ", ".join(names) + (f" and {len(left) - 5} more" if len(left) > 5 else "")


def _forward(stream: Any, pipe: IO[bytes], leaving: threading.Event, report: Reporter) -> None:
    is_last = False
    while not is_last:
        is_last = leaving.is_set()
        if select.select([pipe], [], [], 0 if is_last else _POLL_SECONDS)[0]:
            if not (chunk := os.read(pipe.fileno(), 2**20 if is_last else 2**16)):
                return
            report.emit(Output(stream, chunk.decode("utf-8", "surrogateescape")))
    # What is left running holds the pipe, and would die of its next line if that had no reader.
    with contextlib.suppress(OSError):
        nowhere = subprocess.DEVNULL
        subprocess.Popen(["cat"], stdin=pipe, stdout=nowhere, stderr=nowhere, cwd="/")
