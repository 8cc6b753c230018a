"""The agent's part in taking turns: it stops its worker between them, and asks for the next."""

import contextlib
import os
import queue
from typing import TYPE_CHECKING

import psutil

from trainmark.accelerators.nvml import used_share_of_memory
from trainmark.agent.child import Child, in_threads
from trainmark.agent.processes import descendants, kill_descendants
from trainmark.agent.request import TurnOrder, TurnRequest
from trainmark.core.errors import UsageError
from trainmark.core.events import TurnEnded
from trainmark.core.serialization import to_json
from trainmark.core.turns import MESSAGE
from trainmark.machine.limits import available_memory, memory_limit

if TYPE_CHECKING:
    from trainmark.agent.main import Agent

# Short of failing, a full host swaps, and a full GPU makes libraries choose slower kernels.
_FULLEST = 0.85


class TurnKeeper:
    def __init__(self, agent: "Agent", order: TurnOrder, child: Child, ranks: int) -> None:
        """`ranks` counts this host's processes that run the timing loop."""
        self._agent, self._order, self._child, self._ranks = agent, order, child, ranks
        self._ended: queue.SimpleQueue[TurnEnded] = queue.SimpleQueue()
        self.descriptor, self._pipe = os.pipe()  # the first is for `turns.attach`
        child.target.partners = order.count - 1
        in_threads([self._serve])

    def on_turn_ended(self, state: TurnEnded) -> None:
        self._ended.put(state)

    def _serve(self) -> None:
        watchdog, sampler, fits = self._agent.watchdog, self._child.sampler, False
        while True:
            state, *_ = (self._ended.get() for _ in range(self._ranks))
            watchdog.set_waiting(True)
            sampler.mark_wait()
            gpus = self._child.target.gpus or []
            fits = fits or all_sides_fit(self._order, _resident_bytes(), gpus)
            try:
                turn = self._agent.ask("turn", value=to_json(TurnRequest(state, fits, gpus)))
            except UsageError:  # another side failed, or the launcher has gone
                kill_descendants()
                return
            sampler.mark_wait()
            os.write(self._pipe, MESSAGE.pack(*turn) * self._ranks)
            watchdog.set_waiting(False)


def _resident_bytes() -> int:
    total = 0
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def all_sides_fit(order: TurnOrder, own_bytes: int, gpus: list[str]) -> bool:
    """If those that are yet to start are like those that have."""
    started = order.index + 1
    room = min(started * own_bytes + available_memory(), memory_limit() or float("inf"))
    shares = [own_bytes / room, *((used_share_of_memory(uuid) or 0) / started for uuid in gpus)]
    return order.count * max(shares) <= _FULLEST
