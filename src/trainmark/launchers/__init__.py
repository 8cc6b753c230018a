"""Starting a Plan's agents, here or elsewhere, and passing on their events."""

import threading

from trainmark.agent.request import RunRequest
from trainmark.core.events import Listener
from trainmark.launchers.base import Launcher
from trainmark.launchers.connection import Connection
from trainmark.launchers.ssh import SshLauncher
from trainmark.spec.plan import Plan


def launchers_for(plan: Plan) -> list[Launcher]:
    """One for each host, in the order of their ranks."""
    return [SshLauncher(host, plan.ssh_options) for host in plan.hosts] or [Launcher()]


def launch(request: RunRequest, listener: Listener, stop: threading.Event | None = None) -> None:
    """Run one process of a run, on all its hosts. However this ends, no worker is left running.

    `stop` is Ctrl-C for a thread that cannot get one.
    """
    first, *others = launchers = launchers_for(request.plan)
    if others:
        from trainmark.launchers.multi_host import MultiHostJob  # local runs start sooner without

        MultiHostJob(request, launchers, listener).run()
    else:
        Connection(first, request, listener).run(stop)
