"""The agent: starts a worker or a watched program, monitors it, and says how it ended.

It asks the launcher for its order, and sends events, over the lines of host/wire.py.
"""

import signal
import sys
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.specs import make_spec
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import linux, wire
from trainmark.host.luggage import unpacking
from trainmark.host.watchdog import Watchdog, kill_descendants
from trainmark.host.watched import see_out_program
from trainmark.machine.facts import machine_facts, trainmark_facts


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    with linux.take_standard_output() as output:
        channel = wire.Channel(output.fileno())
        order = wire.ask(channel, "order")
        report = Reporter(channel, order["repeat"], rank=None)
        spec = make_spec(order["benchmark"], order["options"])
        machine = machine_facts()
        report.emit("facts", machine=machine, software=order.get("trainmark") or trainmark_facts())
        _see_out(spec, machine, order, report)
        if not order.get("inside"):  # or the agent outside the container has the last word
            report.forward(wire.GOODBYE)


def _see_out(spec: Spec, machine: dict[str, Any], order: dict[str, Any], report: Reporter) -> None:
    linux.adopt_orphans()
    watchdog = Watchdog(spec)
    try:
        with unpacking(spec, order.pop("luggage", None), report) as (spec, folder):
            if isinstance(spec, WatchSpec):
                see_out_program(spec, order["standard_input"], watchdog, report)
            else:
                from trainmark.host.supervised import (
                    see_out_worker,
                )  # `watch` starts sooner without

                order["folder"] = folder and str(folder)
                see_out_worker(spec, machine, order, watchdog, report)
    except UsageError as error:
        status, message = watchdog.verdict or (REFUSED, str(error))
        report.emit("failure", status=status, message=message)
    finally:
        kill_descendants()
