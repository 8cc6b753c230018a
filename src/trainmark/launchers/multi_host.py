"""Several hosts at once: as one distributed job, or each by itself."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from trainmark.agent.request import RunRequest
from trainmark.core.events import Event, Facts, Failure, Listener, Note, Output
from trainmark.core.result import HostInfo, Machine
from trainmark.launchers.base import Launcher
from trainmark.launchers.connection import Connection
from trainmark.launchers.signals import SIGNALS

T = TypeVar("T")

_POLL_SECONDS = 0.1


def run_in_parallel(tasks: Sequence[Callable[[], T]], stop: threading.Event) -> list[T]:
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


def listeners_by_host(listener: Listener) -> Callable[[str], Listener]:
    """A listener for each host's thread. They take turns, and add the `host` to its events."""
    lock = threading.Lock()

    def listen(host: str, event: Event) -> None:
        with lock:
            listener(dataclasses.replace(event, host=host))

    return lambda host: partial(listen, host)


class MultiHostJob:
    """One distributed job, whose events read as those of one process."""

    def __init__(
        self,
        request: RunRequest,
        launchers: list[Launcher],
        listener: Listener,
        next_turn: Callable[[list[Any]], Any],
    ) -> None:
        self._next_turn = next_turn
        self._request, self._launchers, self._listener = request, launchers, listener
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._barrier = threading.Barrier(len(launchers))
        self._values: list[Any] = [None] * len(launchers)
        self._machines: list[HostInfo | None] = [None] * len(launchers)
        self._has_failed = self._ranks_run = False

    def run(self) -> None:
        ranks = range(len(self._launchers))
        run_in_parallel([partial(self._run_host, rank) for rank in ranks], self._stop)

    def _run_host(self, rank: int) -> None:
        plan = dataclasses.replace(self._request.plan, host_rank=rank)
        request = dataclasses.replace(self._request, plan=plan)
        listen, exchange = partial(self._on_event, rank), partial(self._exchange, rank)
        launcher, next_turn = self._launchers[rank], partial(self._share_turn, rank)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                Connection(launcher, request, listen, exchange, next_turn).run(self._stop)
        finally:
            self._barrier.abort()

    def _share_turn(self, rank: int, request: Any) -> Any:
        """Host 0 asks for the job, once every host waits."""
        requests = self._exchange(rank, request)
        turns = self._exchange(rank, self._next_turn(requests) if requests and not rank else None)
        return turns and turns[0]

    def _exchange(self, rank: int, value: Any) -> list[Any] | None:
        """Every host's value, once all have given one. None if the job is off."""
        self._values[rank] = value
        try:
            self._barrier.wait()
            values = list(self._values)
            self._barrier.wait()
        except threading.BrokenBarrierError:
            return None
        return values

    def _on_event(self, rank: int, event: Event) -> None:
        host = self._launchers[rank].host
        with self._lock:
            self._ranks_run |= event.rank is not None
            if isinstance(event, Failure):
                self._fail(host, event)
            elif rank == 0 or isinstance(event, Output):
                self._listener(event)
            elif isinstance(event, Note):  # the agent's; workers leave the talking to rank 0
                self._listener(dataclasses.replace(event, text=f"On {host}: {event.text}"))
            if isinstance(event, Facts) and event.machine and event.machine.hostname:
                facts = {name: event.machine[name] for name in HostInfo.declared_fields}
                self._machines[rank] = HostInfo.of(facts)
                machine = Machine(hosts=list(self._machines))
                self._listener(Facts(machine=machine, repeat=event.repeat, time=event.time))

    def _fail(self, host: str | None, failure: Failure) -> None:
        """The first failure is the real one, and ends the job everywhere."""
        if self._has_failed:
            return
        # Once the ranks run, a host may be passing on another's failure.
        is_own = not self._ranks_run and failure.status != "interrupted"
        if is_own and not failure.host:  # a lost connection has named it already
            failure = dataclasses.replace(failure, message=f"On {host}: {failure.message}")
        self._has_failed = True
        self._listener(failure)
        self._stop.set()
        self._barrier.abort()
