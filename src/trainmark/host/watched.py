"""The agent's part in `trainmark watch`: any program, run as a shell would have run it."""

import base64
import os
import subprocess
from functools import partial
from typing import IO

from trainmark.core import secrets
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import endings, linux
from trainmark.host.child import Child, in_threads
from trainmark.host.watchdog import Watchdog

_LAST_WORDS_SECONDS = 0.5  # for a `tee` that the program leaves behind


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
    follow_program(process, child, watchdog, report)


def follow_program(
    process: "subprocess.Popen[bytes]", child: Child, watchdog: Watchdog, report: Reporter
) -> None:
    assert process.stdout
    assert process.stderr
    pipes = {"stdout": process.stdout, "stderr": process.stderr}
    threads = in_threads(partial(_forward, name, pipe, report) for name, pipe in pipes.items())
    code, verdict = child.wait(), watchdog.verdict
    for thread in threads:
        thread.join(_LAST_WORDS_SECONDS)
    child.finish(status=code)
    for thread in threads:
        # Whoever reads our output may be slow, and none of it may be lost.
        while thread.is_alive() and not watchdog.verdict:
            thread.join(_LAST_WORDS_SECONDS)
    if verdict or code:
        status, message = verdict or endings.of_exit(code, "The program")
        report.emit("failure", status=status, message=message.replace(" early,", ""))
    else:
        report.emit("done")


def _forward(stream: str, pipe: IO[bytes], report: Reporter) -> None:
    while chunk := os.read(pipe.fileno(), 2**16):
        report.emit("output", stream=stream, data=base64.b64encode(chunk).decode())
