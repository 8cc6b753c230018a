"""The agent: starts a worker or a watched program, monitors it, and says how it ended.

Standard input brings the order as one JSON line, then heartbeats. Standard output takes events.
"""

import json
import signal
import sys

from trainmark.core.errors import UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.specs import make_spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import linux
from trainmark.host.watchdog import Watchdog, kill_descendants
from trainmark.host.watched import see_out_program
from trainmark.machine.facts import machine_facts, trainmark_facts


def main() -> None:
    linux.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    order = json.loads(sys.stdin.readline())
    spec = make_spec(order["benchmark"], order["options"])
    report = Reporter(linux.take_standard_output(), order["repeat"], rank=None)
    watchdog = Watchdog(spec)
    try:
        machine = machine_facts()
        report.emit("facts", machine=machine, software=trainmark_facts())
        if isinstance(spec, WatchSpec):
            see_out_program(spec, order.get("standard_input"), watchdog, report)
        else:
            from trainmark.host.supervised import see_out_worker  # `watch` starts sooner without

            see_out_worker(spec, machine, order, watchdog, report)
    except UsageError as error:
        status, message = watchdog.verdict or (REFUSED, str(error))
        report.emit("failure", status=status, message=message)
    finally:
        kill_descendants()
