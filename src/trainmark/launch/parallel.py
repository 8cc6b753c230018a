"""Tasks on threads of their own, which Ctrl-C ends in order."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import TypeVar

from trainmark.core.events import Event
from trainmark.launch.link import Listener
from trainmark.launch.signals import SIGNALS

T = TypeVar("T")

_POLL_SECONDS = 0.1


def all_at_once(tasks: Sequence[Callable[[], T]], stop: threading.Event) -> list[T]:
    """Ctrl-C, or an exception in one task, sets `stop`, and is raised once all have ended."""
    with SIGNALS.deferred(), futures.ThreadPoolExecutor(len(tasks)) as pool:
        try:
            running = [pool.submit(task) for task in tasks]
            while not SIGNALS.first:
                ended, left = futures.wait(running, _POLL_SECONDS, futures.FIRST_EXCEPTION)
                if not left or any(each.exception() for each in ended):
                    break
        finally:
            stop.set()
    return [each.result() for each in running]


def naming_hosts(show: Listener) -> Callable[[str], Listener]:
    """A listener for each host's thread. They take turns, and add the `host` to its events."""
    showing = threading.Lock()

    def show_on(host: str, event: Event) -> None:
        with showing:
            show(event | {"host": host})

    return lambda host: partial(show_on, host)
