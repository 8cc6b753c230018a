"""The agent's part in `trainmark watch`: any program, run as a shell would have run it."""

import base64
import contextlib
import math
import os
import select
import signal
import subprocess
import threading
import time
from functools import partial
from typing import IO

import psutil

from trainmark.core import pauses, secrets
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import endings, linux, processes
from trainmark.host.child import Child, in_threads
from trainmark.host.watchdog import GracefulStop, Watchdog

_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 0.5  # a `tee` that the program leaves behind ends sooner
_IDLE_SECONDS = 20.0  # what uses no CPU time for this long is a daemon, and may never end


def see_out_program(
    spec: WatchSpec, standard_input: int | None, watchdog: Watchdog, report: Reporter
) -> None:
    environment = linux.given_environment() | dict(spec.env)
    report.emit("facts", software={"environment": secrets.recorded(environment)})
    child = Child(spec, environment, watchdog, report)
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
    follow_program(spec, process, child, watchdog, report)


def follow_program(
    spec: WatchSpec,
    process: "subprocess.Popen[bytes]",
    child: Child,
    watchdog: Watchdog,
    report: Reporter,
) -> None:
    def ask(number: signal.Signals) -> None:
        processes.signal_each(processes.attached(process.pid), number)

    watchdog.graceful = GracefulStop(ask, "the program to end", spec.grace_period)
    assert process.stdout
    assert process.stderr
    pipes, leaving = {"stdout": process.stdout, "stderr": process.stderr}, threading.Event()
    threads = in_threads(partial(_forward, *each, leaving, report) for each in pipes.items())
    code, verdict = child.wait(), watchdog.verdict
    while verdict and processes.attached(process.pid):  # a shell ends before its program has saved
        time.sleep(_POLL_SECONDS)
    watchdog.graceful = GracefulStop(ask, "what the program left running", spec.grace_period)
    watchdog.may_kill = bool(verdict)
    child.finish(status=code)
    _wait_for_leftovers(spec, watchdog, report)
    watchdog.may_kill = False
    leaving.set()
    for thread in threads:
        thread.join()  # whoever reads our output may be slow, and none of it may be lost
    if verdict or code:
        status, message = verdict or endings.of_exit(code, "The program")
        report.emit("failure", status=status, message=message.replace(" early,", ""))
    else:
        report.emit("done")


def _wait_for_leftovers(spec: WatchSpec, watchdog: Watchdog, report: Reporter) -> None:
    """Such as a checkpoint's upload. What outlasts the wait is left running, as by a shell."""
    earlier, names, used = watchdog.verdict, "", dict[int, float]()
    began = last_busy = pauses.clock()
    idle_limit = math.inf if spec.rental else _IDLE_SECONDS  # there, leaving is losing
    while left := processes.descendants():
        now, before, used = pauses.clock(), used, _cpu_times(left)
        last_busy = last_busy if used == before else now
        is_over = now - began >= spec.grace_period or now - last_busy >= idle_limit
        if is_over or watchdog.verdict != earlier:
            fate = "ends with the instance" if spec.rental else "goes on, and its output is dropped"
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


def _forward(stream: str, pipe: IO[bytes], leaving: threading.Event, report: Reporter) -> None:
    is_last = False
    while not is_last:
        is_last = leaving.is_set()
        if select.select([pipe], [], [], 0 if is_last else _POLL_SECONDS)[0]:
            if not (chunk := os.read(pipe.fileno(), 2**20 if is_last else 2**16)):
                return
            report.emit("output", stream=stream, data=base64.b64encode(chunk).decode())
    # What is left running holds the pipe, and would die of its next line if that had no reader.
    with contextlib.suppress(OSError):
        nowhere = subprocess.DEVNULL
        subprocess.Popen(["cat"], stdin=pipe, stdout=nowhere, stderr=nowhere, cwd="/")
