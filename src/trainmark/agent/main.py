"""The agent: starts a worker or a watched program, monitors it, and says how it ended.

It asks the launcher for its request, and sends events, over the lines of `protocol.py`. Each kind
of request imports its own modules, so that a plain `watch` starts soon.
"""

import contextlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainmark.accelerators.clocks import restore_left_behind
from trainmark.agent import protocol
from trainmark.agent.processes import disown_children, kill_descendants
from trainmark.agent.request import RunRequest
from trainmark.agent.staging import staged
from trainmark.agent.watchdog import Watchdog
from trainmark.core import pauses
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Facts, Failure
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.core.result import Machine
from trainmark.core.serialization import from_json
from trainmark.machine import linux
from trainmark.machine.facts import machine_facts
from trainmark.spec.base import Spec
from trainmark.spec.watch import WatchSpec

if TYPE_CHECKING:
    from trainmark.agent.containers import Container


def main() -> None:
    disown_children()
    with linux.take_standard_output() as output:
        channel = protocol.Channel(output.fileno())
        request = from_json(RunRequest, protocol.ask(channel, "request"))
        agent = Agent.create(request, channel)
        agent.run()
        agent.writer.write_line(protocol.GOODBYE)


@dataclass(frozen=True)
class Agent:
    request: RunRequest
    spec: Spec
    machine: Machine
    watchdog: Watchdog
    report: Reporter
    writer: EventWriter  # for lines that need no decoding on their way to the launcher

    @classmethod
    def create(cls, request: RunRequest, channel: protocol.Channel) -> "Agent":
        spec, writer = request.spec(), EventWriter(channel)
        report = Reporter(writer, request.repeat, rank=None)
        pauses.create()
        watchdog = Watchdog(spec, request, channel, report)
        restore_left_behind(report.note)
        machine = machine_facts()
        report.emit(Facts(machine=machine, software=request.software))
        return cls(request, spec, machine, watchdog, report, writer)

    def ask(self, what: str, **details: Any) -> Any:
        """The launcher's answer."""
        self.writer.write_line(json.dumps({"ask": what, **details}))
        return self.watchdog.next_answer()

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                container = self._prepare(stack)
                if isinstance(self.spec, WatchSpec):
                    self._watch(self.spec, container)
                else:
                    self._benchmark(container)
            except UsageError as error:
                self.report.emit(self.watchdog.failure or Failure("refused", str(error)))
            except RunError as error:
                self.report.emit(self.watchdog.failure or Failure("failed", str(error)))
            finally:
                if self.watchdog.may_kill:
                    kill_descendants()
        self.watchdog.flush_reports()

    def _prepare(self, stack: contextlib.ExitStack) -> "Container | None":
        spec, container, is_outermost = self.spec, None, not self.request.in_container
        if spec.image and is_outermost:
            from trainmark.agent.containers import Container, removing

            container = Container(
                spec, stack.enter_context(removing(spec)), self.machine, self.report
            )
        linux.adopt_orphans()
        if spec.gpu_clocks and is_outermost:
            from trainmark.agent.placement import setting_clocks

            stack.enter_context(setting_clocks(spec, self.request, self.machine, self.report))
        return container

    def _benchmark(self, container: "Container | None") -> None:
        if container:
            from trainmark.agent.in_container import run_worker_in_container

            run_worker_in_container(self, container)
            return
        from trainmark.agent.run_worker import run_worker

        with staged(self.request, self.report) as (plan, folder):
            run_worker(self, plan, folder)

    def _watch(self, spec: WatchSpec, container: "Container | None") -> None:
        from trainmark.agent.run_program import report_script, run_program

        with staged(self.request, self.report) as (plan, _):
            report_script(spec, self.report)
            if container:
                from trainmark.agent.in_container import run_program_in_container

                run_program_in_container(self, spec, plan, container)
            else:
                run_program(self, spec, plan)
