"""Monitors the process that started it, from outside, so that its interpreter lock stays free.

Standard input brings a request as one JSON line, and later any line to stop. Standard output takes
events: `start` once the monitors run, and the series at the end. It also records when that process
is paused.
"""

import json
import os
import select
import sys

import psutil

from trainmark.agent.child import make_sampler
from trainmark.core import pauses, secrets
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts, Failure, ProcessStarted
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.core.result import Software
from trainmark.core.version import trainmark_facts
from trainmark.machine import linux
from trainmark.machine.facts import machine_facts
from trainmark.monitors.base import Target
from trainmark.monitors.process_tree import Tree
from trainmark.spec.watch import BlockSpec

_POLL_SECONDS = 0.1


def main() -> None:
    request = json.loads(sys.stdin.readline())
    spec, parent = BlockSpec.from_options(request["options"]), request["pid"]
    pauses.attach(request["pauses"])
    report = Reporter(EventWriter(linux.take_standard_output()), rank=None)
    software = {**trainmark_facts(), "environment": secrets.recorded(os.environ)}
    report.emit(Facts(machine=machine_facts(), software=Software.of(software)))
    try:
        sampler = make_sampler(spec, spec.monitor, Target(Tree(parent), os.environ))
    except UsageError as error:
        report.emit(Failure("refused", str(error)))
        return
    sampler.start()
    report.emit(ProcessStarted())
    watched, paused_before = psutil.Process(parent), pauses.total()
    # The parent's forks hold our input open, so its end would not tell us of the parent's death.
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        if os.getppid() != parent:
            return
        pauses.record(watched.status() == psutil.STATUS_STOPPED)
    pauses.record(False)
    if seconds := pauses.total() - paused_before:
        report.pause(seconds)
    sampler.finish(report)
    linux.exit_now()
