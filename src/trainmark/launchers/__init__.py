"""Starting a Plan's agents, here or elsewhere, and passing on their events."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from trainmark.agent.request import RunRequest, TurnOrder
from trainmark.core.events import Listener
from trainmark.core.turns import Turn
from trainmark.launchers.base import Launcher
from trainmark.launchers.connection import Connection
from trainmark.launchers.ssh import SshLauncher
from trainmark.spec.plan import Plan


class Turns(NamedTuple):
    """How a run takes turns with others."""

    order: TurnOrder
    # Takes each host's TurnRequest and the run's listener, and waits. None ends the run.
    next_turn: Callable[[list[Any], Listener], Turn | None]


def launchers_for(plan: Plan) -> list[Launcher]:
    """One for each host, in the order of their ranks."""
    return [SshLauncher(host, plan.ssh_options) for host in plan.hosts] or [Launcher()]


def launch(
    request: RunRequest,
    listener: Listener,
    stop: threading.Event | None = None,
    turns: Turns | None = None,
) -> None:
    """Run one process of a run, on all its hosts. However this ends, no worker is left running.

    `stop` is Ctrl-C for a thread that cannot get one.
    """

    def next_turn(hosts: list[Any]) -> Turn | None:
        assert turns
        return turns.next_turn(hosts, listener)

    request = dataclasses.replace(request, turn_order=turns.order if turns else None)
    first, *others = launchers = launchers_for(request.plan)
    if others:
        from trainmark.launchers.multi_host import MultiHostJob  # local runs start sooner without

        MultiHostJob(request, launchers, listener, next_turn).run()
    else:
        Connection(first, request, listener, next_turn=lambda host: next_turn([host])).run(stop)
