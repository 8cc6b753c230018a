"""One distributed job on several SSH hosts, heard as if it were one process."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from trainmark.core.events import Event
from trainmark.launchers.connection import Link, Listener
from trainmark.launchers.signals import SIGNALS
from trainmark.spec.distributed import DistributedSpec

T = TypeVar("T")

_POLL_SECONDS = 0.1

_HOST_FACTS = ("hostname", "cpu_model", "usable_cores", "memory", "gpus")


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


def run_job(spec: DistributedSpec, repeat: int, listen: Listener) -> None:
    job = _Job(spec, repeat, listen)
    all_at_once([partial(job.take_part, rank) for rank in range(spec.hosts_count)], job.stop)


class _Job:
    def __init__(self, spec: DistributedSpec, repeat: int, listen: Listener) -> None:
        self._spec, self._repeat, self._listen = spec, repeat, listen
        self.stop = threading.Event()
        self._lock = threading.Lock()
        self._everyone = threading.Barrier(spec.hosts_count)
        self._said: list[Any] = [None] * spec.hosts_count
        self._machines: list[Any] = [None] * spec.hosts_count
        self._failed = self._ranks_run = False

    def take_part(self, rank: int) -> None:
        spec = dataclasses.replace(self._spec, host_rank=rank)
        link = Link(spec, self._repeat, partial(self._hear, rank), partial(self._exchange, rank))
        try:
            with contextlib.suppress(KeyboardInterrupt):
                link.run(self.stop)
        finally:
            self._everyone.abort()

    def _exchange(self, rank: int, question: Event) -> list[Any] | None:
        """What every host said, once all have spoken. None if the job is off."""
        self._said[rank] = question["value"]
        try:
            self._everyone.wait()
            said = list(self._said)
            self._everyone.wait()
        except threading.BrokenBarrierError:
            return None
        return said

    def _hear(self, rank: int, event: Event) -> None:
        with self._lock:
            self._ranks_run |= event.get("rank") is not None
            if event["event"] == "failure":
                self._fail(self._spec.host[rank], event)
            elif rank == 0 or event["event"] == "log":
                self._listen(event)
            elif event["event"] == "note":  # the agent's; workers leave the talking to rank 0
                self._listen(event | {"text": f"On {self._spec.host[rank]}: {event['text']}"})
            if "hostname" in event.get("machine", {}):
                self._machines[rank] = {key: event["machine"][key] for key in _HOST_FACTS}
                self._listen(event | {"machine": {"hosts": list(self._machines)}, "software": {}})

    def _fail(self, host: str, event: Event) -> None:
        """The first failure is the real one, and ends the job everywhere."""
        if self._failed:
            return
        # Once the ranks run, a host may be passing on another's failure.
        is_own = not self._ranks_run and event["status"] != "interrupted"
        if is_own and host not in event["message"]:
            event = event | {"message": f"On {host}: {event['message']}"}
        self._failed = True
        self._listen(event)
        self.stop.set()
        self._everyone.abort()
