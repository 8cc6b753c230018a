"""The agent: starts a worker or a watched program, monitors it, and says how it ended.

It asks the launcher for its order, and sends events, over the lines of host/wire.py. Each kind of
order imports its own modules, so that a plain `watch` starts soon.
"""

import contextlib
from pathlib import Path
from typing import Any

from trainmark.core import pauses
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.source import code_digest, scripts_in
from trainmark.core.specs import make_spec
from trainmark.core.specs.base import Spec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host import linux, wire
from trainmark.host.luggage import unpacking
from trainmark.host.processes import disown_children, kill_descendants
from trainmark.host.watchdog import Watchdog
from trainmark.host.watched import see_out_program
from trainmark.machine.facts import machine_facts
from trainmark.machine.gpu_clocks import restore_left_behind


def main() -> None:
    disown_children()
    with linux.take_standard_output() as output:
        channel = wire.Channel(output.fileno())
        order = wire.ask(channel, "order")
        report = Reporter(channel, order["repeat"], rank=None)
        Agent(order, channel, report).see_out()
        report.forward(wire.GOODBYE)


class Agent:
    def __init__(self, order: dict[str, Any], channel: wire.Channel, report: Reporter) -> None:
        self._order, self._report = order, report
        self._spec = make_spec(order["benchmark"], order["options"])
        order["pauses"] = pauses.create()
        self._watchdog = Watchdog(self._spec, order, channel, report)
        restore_left_behind(report.note)
        self._machine = machine_facts()
        report.emit("facts", machine=self._machine, software=order["trainmark"])

    def see_out(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                self._start(stack)
            except (UsageError, RunError) as error:
                own = REFUSED if isinstance(error, UsageError) else "failed", str(error)
                status, message = self._watchdog.verdict or own
                self._report.emit("failure", status=status, message=message)
            finally:
                if self._watchdog.may_kill:
                    kill_descendants()
        self._watchdog.finish_telling()

    def _start(self, stack: contextlib.ExitStack) -> None:
        spec, order, watchdog, report = self._spec, self._order, self._watchdog, self._report
        container = None
        if spec.image and not order.get("inside"):
            from trainmark.host.containers import Container, removing

            name = stack.enter_context(removing(spec))
            container = Container(spec, name, self._machine, report)
        linux.adopt_orphans()
        if spec.gpu_clocks and not order.get("inside"):
            from trainmark.host.clocks import setting_clocks

            stack.enter_context(setting_clocks(spec.gpu_clocks, spec, self._machine, report))
        if container and not isinstance(spec, WatchSpec):
            from trainmark.host.contained import see_out_container

            see_out_container(spec, container, order, watchdog, report)
            return
        spec, folder = stack.enter_context(unpacking(spec, order.pop("luggage", None), report))
        report.emit("facts", source=_code_digests(spec, folder))
        if not isinstance(spec, WatchSpec):
            from trainmark.host.supervised import see_out_worker

            order["folder"] = folder and str(folder)
            see_out_worker(spec, self._machine, order, watchdog, report)
        elif container:
            from trainmark.host.watched_image import see_out_program_in

            see_out_program_in(container, spec, order, watchdog, report)
        else:
            see_out_program(spec, order["standard_input"], watchdog, report)


def _code_digests(spec: Spec, folder: Path | None) -> dict[str, str]:
    file = Path((getattr(spec, "model", None) or "").rpartition(":")[0]).expanduser()
    digests = {
        "model_file": code_digest([(folder or Path()) / file] if file.suffix == ".py" else []),
        "script": code_digest(scripts_in(spec.command) if isinstance(spec, WatchSpec) else []),
    }
    return {name: digest for name, digest in digests.items() if digest}
