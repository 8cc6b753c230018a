"""Copies to, from, within and between GPUs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from trainmark.benchmarks.hardware.bench import Bench
from trainmark.benchmarks.hardware.figures import Figure, Figures, Task
from trainmark.timing.communicator import Communicator

WITHIN = "device_to_device"
HOST = torch.device("cpu")


class Route(NamedTuple):
    name: str
    source: torch.device
    target: torch.device
    pinned: bool = False


def measure_transfers(
    size: int, memory: str | None, devices: int, copies: int, figures: Figures, bench: Bench
) -> Figure:
    """Returns the figure of the copy within each GPU."""
    own, communicator, found = (
        torch.device("cuda", torch.cuda.current_device()),
        bench.communicator,
        {},
    )
    peer = torch.device("cuda", (own.index + 1) % devices)
    if peer != own and not torch.cuda.can_device_access_peer(own, peer):
        bench.report.note(
            "The GPUs have no peer access, so copies between them go through the host."
        )
    for route in routes(own, peer, memory != "pageable", also_pageable=memory is None):
        found[route.name] = at_once_and_alone(
            route.name, transfer(route, size, copies), figures, communicator
        )
    return found[WITHIN]


def at_once_and_alone(
    name: str, task: Task, figures: Figures, communicator: Communicator
) -> Figure:
    at_once = figures.add(name, task._replace(work_per_step=task.work_per_step * communicator.size))
    idle = task._replace(step=lambda: None, check=lambda: None)
    for rank in range(communicator.size) if communicator.size > 1 else ():
        title = f"{name.replace('_', ' ')} on rank {rank} alone"
        alone = figures.measure(title, task if rank == communicator.rank else idle)
        figures.report(f"{name}_rank_{rank}", alone.rate, alone.interval)
    return at_once


def routes(
    own: torch.device, peer: torch.device, pinned: bool, also_pageable: bool
) -> Iterator[Route]:
    yield Route("host_to_device", HOST, own, pinned)
    yield Route("device_to_host", own, HOST, pinned)
    yield Route(WITHIN, own, own)
    if peer != own:
        yield Route("between_devices", own, peer)
    if also_pageable:
        yield Route("host_to_device_pageable", HOST, own)
        yield Route("device_to_host_pageable", own, HOST)


def transfer(route: Route, size: int, copies: int) -> Task:
    """One rank's."""
    ends = route.source, route.target
    source, target = (
        torch.zeros(size // 8, dtype=torch.int64, device=at, pin_memory=route.pinned and at == HOST)
        for at in ends
    )
    source.random_(1, 2**62)
    expected = _checksum(source)
    gpus = {at for at in ends if at.type == "cuda"}

    def step() -> None:
        for _ in range(copies):
            target.copy_(source, non_blocking=True)

    def wait() -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    def check() -> str | None:
        # Each end adds up its own, so the check does not rest on the copy that it checks.
        same = _checksum(target) == expected
        target.zero_()
        return None if same else "What arrived is not what was sent."

    # Within a device, the same memory is both read and written.
    return Task(step, wait, check, size * copies * (2 if route.name == WITHIN else 1) / 1e9)


def _checksum(array: torch.Tensor) -> tuple[int, ...]:
    """Sums that wrap around, over strides that tell a misplaced part too."""
    return tuple(int(array[::stride].sum()) for stride in (1, 4099))
