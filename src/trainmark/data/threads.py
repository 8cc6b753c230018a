"""A pool of daemon threads.

The standard pool's threads are joined without limit at exit, so a hung read would hang the process.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
_Task = tuple[Callable[[], Any], "Future[Any]"]

_JOIN_SECONDS = 2.0


class ThreadPool:
    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        stopping = threading.Event()
        threads = [
            threading.Thread(
                target=_worker_loop,
                args=(self._tasks, stopping),
                name="trainmark-data",
                daemon=True,
            )
            for _ in range(count)
        ]
        # Also runs at exit: a thread still inside a decoder would abort the dying interpreter.
        self.close = weakref.finalize(self, _stop, threads, self._tasks, stopping)
        for thread in threads:
            thread.start()

    def submit(self, task: Callable[[], Value]) -> "Future[Value]":
        future: Future[Value] = Future()
        self._tasks.put((task, future))
        if not self.close.alive:
            future.cancel()
        return future


def parallel_map(
    function: Callable[[Item], Value], items: Iterable[Item], threads: int
) -> Iterator[Value]:
    """Like `map`, with only a few results held at a time."""
    workers = ThreadPool(threads)
    pending: deque[Future[Value]] = deque()
    try:
        for item in items:
            pending.append(workers.submit(partial(function, item)))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        workers.close()


def _worker_loop(tasks: "SimpleQueue[_Task | None]", stopping: threading.Event) -> None:
    while entry := tasks.get():
        task, future = entry
        if stopping.is_set():
            future.cancel()
        elif future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        del entry, task, future  # an idle thread must not keep a batch alive


def _stop(
    threads: list[threading.Thread], tasks: "SimpleQueue[_Task | None]", stopping: threading.Event
) -> None:
    stopping.set()
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
