"""Tasks on threads of their own, which Ctrl-C ends in order."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import TypeVar

from trainmark.core.events import Event
from trainmark.launch.link import Listener

T = TypeVar("T")


def all_at_once(tasks: Sequence[Callable[[], T]], stop: threading.Event) -> list[T]:
    """Ctrl-C, or an exception in one task, sets `stop`, and is raised once all have ended."""
    with futures.ThreadPoolExecutor(len(tasks)) as pool:
        try:
            running = [pool.submit(task) for task in tasks]
            futures.wait(running, return_when=futures.FIRST_EXCEPTION)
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
