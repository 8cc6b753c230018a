"""The agent: starts a worker or a watched program, monitors it, and says how it ended.

It asks the launcher for its order, and sends events, over the lines of host/wire.py. Each kind of
order imports its own modules, so that a plain `watch` starts soon.
"""

import contextlib
from pathlib import Path
from typing import Any

from trainmark.accelerators.clocks import restore_left_behind
from trainmark.agent import protocol
from trainmark.agent.processes import disown_children, kill_descendants
from trainmark.agent.run_program import run_program
from trainmark.agent.staging import unpacking
from trainmark.agent.watchdog import Watchdog
from trainmark.core import pauses
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import REFUSED, Reporter
from trainmark.core.source import code_digest, scripts_in
from trainmark.machine import linux
from trainmark.machine.facts import machine_facts
from trainmark.spec import make_spec
from trainmark.spec.base import Spec
from trainmark.spec.watch import WatchSpec


def main() -> None:
    disown_children()
    with linux.take_standard_output() as output:
        channel = protocol.Channel(output.fileno())
        order = protocol.ask(channel, "order")
        report = Reporter(channel, order["repeat"], rank=None)
        Agent(order, channel, report).supervise()
        report.forward(protocol.GOODBYE)


class Agent:
    def __init__(self, order: dict[str, Any], channel: protocol.Channel, report: Reporter) -> None:
        self._order, self._report = order, report
        self._spec = make_spec(order["benchmark"], order["options"])
        order["pauses"] = pauses.create()
        self._watchdog = Watchdog(self._spec, order, channel, report)
        restore_left_behind(report.note)
        self._machine = machine_facts()
        report.emit("facts", machine=self._machine, software=order["trainmark"])

    def supervise(self) -> None:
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
            from trainmark.agent.containers import Container, removing

            name = stack.enter_context(removing(spec))
            container = Container(spec, name, self._machine, report)
        linux.adopt_orphans()
        if spec.gpu_clocks and not order.get("inside"):
            from trainmark.agent.placement import setting_clocks

            stack.enter_context(setting_clocks(spec.gpu_clocks, spec, self._machine, report))
        if container and not isinstance(spec, WatchSpec):
            from trainmark.agent.in_container import run_worker_in_container

            run_worker_in_container(spec, container, order, watchdog, report)
            return
        spec, folder = stack.enter_context(unpacking(spec, order.pop("luggage", None), report))
        report.emit("facts", source=_code_digests(spec, folder))
        if not isinstance(spec, WatchSpec):
            from trainmark.agent.run_worker import run_worker

            order["folder"] = folder and str(folder)
            run_worker(spec, self._machine, order, watchdog, report)
        elif container:
            from trainmark.agent.in_container import run_program_in_container

            run_program_in_container(container, spec, order, watchdog, report)
        else:
            run_program(spec, order["standard_input"], watchdog, report)


def _code_digests(spec: Spec, folder: Path | None) -> dict[str, str]:
    file = Path((getattr(spec, "model", None) or "").rpartition(":")[0]).expanduser()
    digests = {
        "model_file": code_digest([(folder or Path()) / file] if file.suffix == ".py" else []),
        "script": code_digest(scripts_in(spec.command) if isinstance(spec, WatchSpec) else []),
    }
    return {name: digest for name, digest in digests.items() if digest}
