"""The agent's part in taking turns: it stops its worker between them, and asks for the next."""

import contextlib
import os
import queue
import time
from typing import TYPE_CHECKING

import psutil

from trainmark.accelerators.nvml import used_share_of_memory
from trainmark.agent.child import Child, in_threads
from trainmark.agent.processes import descendants, kill_descendants
from trainmark.agent.request import TurnOrder, TurnRequest
from trainmark.core.errors import UsageError
from trainmark.core.serialization import to_json
from trainmark.core.turns import MESSAGE, TurnEnded
from trainmark.machine.doubts import NOTABLE_CORES, is_crowded
from trainmark.machine.limits import allowed_cpus, available_memory, memory_limit
from trainmark.monitors.base import Target, UnavailableError
from trainmark.monitors.process_tree import Tree
from trainmark.monitors.system import Contention, Cpu

if TYPE_CHECKING:
    from trainmark.agent.main import Agent

# Short of failing, a full host swaps, and a full GPU makes libraries choose slower kernels.
_FULLEST = 0.85
_TICKS_SECONDS = 0.03  # less may be rounding: the kernel counts others' time in ticks of 10 ms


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
        neighbours = Neighbours()
        while True:
            state, *_ = (self._ended.get() for _ in range(self._ranks))
            watchdog.set_waiting(True)
            was_disturbed = neighbours.took_cores()
            sampler.mark_wait()
            gpus = self._child.target.gpus or []
            fits = fits or all_sides_fit(self._order, _resident_bytes(), gpus)
            request = TurnRequest(state, fits, gpus, was_disturbed)
            try:
                turn = self._agent.ask("turn", value=to_json(request))
            except UsageError:  # another side failed, or the launcher has gone
                kill_descendants()
                return
            sampler.mark_wait()
            neighbours.took_cores()  # in the other sides' turns, which says nothing
            os.write(self._pipe, MESSAGE.pack(*turn) * self._ranks)
            watchdog.set_waiting(False)


class Neighbours:
    """Read between turns, so it works with --no-monitors too."""

    def __init__(self) -> None:
        self._tree, self._monitors = Tree(os.getpid()), [Cpu(), Contention()]
        self._totals: dict[str, float] = {}
        self._read_at = 0.0
        try:
            for monitor in self._monitors:
                monitor.start(Target(self._tree, {}))
        except UnavailableError:
            self._monitors = []

    def took_cores(self) -> bool:
        """Since the last call. False where the kernel does not say."""
        before, since, self._totals = self._totals, self._read_at, {}
        with contextlib.suppress(OSError):
            self._tree.refresh()
            values = (item for monitor in self._monitors for item in monitor.sample().items())
            self._totals = {name: value for name, value in values if isinstance(value, float)}
        self._read_at = time.monotonic()
        own, others, steal = (
            (self._totals.get(name, 0) - before.get(name, 0)) / (self._read_at - since)
            for name in ("cores", "other_processes", "steal")
        )
        lost = others + steal
        is_known = before.keys() == self._totals.keys()
        least = max(NOTABLE_CORES, _TICKS_SECONDS / (self._read_at - since))
        return is_known and lost >= least and is_crowded(own + lost, len(allowed_cpus()))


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
