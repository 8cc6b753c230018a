"""How workers reach the shards: on server processes, or among themselves."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainmark.frameworks.torch.distributed import shards
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator, send_json
from trainmark.frameworks.torch.distributed.flat import Flat
from trainmark.frameworks.torch.distributed.shards import Part, Shard, state_shapes, wait_for
from trainmark.training.config import TrainConfig


class Transport(Protocol):
    """Every worker makes each call."""

    def step(self, flats: list[Flat], rate: float) -> None:
        """Trade each shard's gradients, already divided by the workers' count, for its weights."""

    def fetch(self) -> dict[str, Tensor]:
        """The shards' weights and optimizer state, on every worker."""

    def store(self, state: Mapping[str, Tensor]) -> None:
        """Set them all from `state`, which is the same on every worker."""

    def stop(self) -> None: ...


class Servers:
    def __init__(
        self, config: TrainConfig, communicator: TorchCommunicator, parts: list[Part]
    ) -> None:
        self._config, self._communicator = config, communicator
        self._parts = dict(zip(communicator.server_ranks, parts, strict=True))
        self._clients = (
            communicator.host_leaders
            if communicator.within_host
            else list(range(communicator.size))
        )
        for server, part in self._parts.items() if communicator.rank == 0 else ():
            options = {"options": config.spec.to_record(), "precision": config.precision}
            send_json(options | {"part": part, "clients": self._clients}, server)

    def _command(self, server: int, command: int, rate: float = 0.0) -> None:
        dist.send(
            torch.tensor([command, rate], dtype=torch.float64), server, tag=shards.COMMAND_TAG
        )

    def step(self, flats: list[Flat], rate: float) -> None:
        communicator = self._communicator
        if communicator.within_host:
            self._within_host(flats, dist.reduce)
        pairs = [(flat.buffer, server) for flat, server in zip(flats, self._parts, strict=True)]
        if self._config.spec.asynchronous:
            for buffer, server in pairs:  # in one order, or two workers could each hold one up
                self._command(server, shards.STEP, rate)
                dist.send(buffer, server)
                dist.recv(buffer, server)
        elif communicator.rank in self._clients:
            for server in self._parts if communicator.rank == 0 else ():
                self._command(server, shards.STEP, rate)
            wait_for([dist.isend(*pair) for pair in pairs])
            wait_for([dist.irecv(*pair) for pair in pairs])
        if communicator.within_host:
            self._within_host(flats, dist.broadcast)

    def _within_host(self, flats: list[Flat], collective: Callable[..., object]) -> None:
        for flat in flats:
            on_device = flat.buffer.to(self._communicator.device)
            collective(
                on_device, self._communicator.host_leader, group=self._communicator.within_host
            )
            flat.buffer.copy_(on_device)

    def fetch(self) -> dict[str, Tensor]:
        self._communicator.exchange(None)  # every worker's last gradient is in
        state: dict[str, Tensor] = {}
        for server, part in self._parts.items():
            flat = Flat(state_shapes(part, self._config))
            if self._communicator.rank == 0:
                self._command(server, shards.FETCH)
                dist.recv(flat.buffer, server)
            dist.broadcast(flat.buffer, 0, self._communicator.control)
            state |= flat.views
        return state

    def store(self, state: Mapping[str, Tensor]) -> None:
        for server, part in self._parts.items() if self._communicator.rank == 0 else ():
            flat = Flat(state_shapes(part, self._config))
            flat.fill(state)
            self._command(server, shards.STORE)
            dist.send(flat.buffer, server)
        self._communicator.exchange(None)

    def stop(self) -> None:
        self._communicator.exchange(None)
        for server in self._parts if self._communicator.rank == 0 else ():
            self._command(server, shards.STOP)


class AmongWorkers:
    """Rank i holds part i: one part on rank 0's CPU, or one on each rank's device."""

    def __init__(
        self, config: TrainConfig, communicator: TorchCommunicator, parts: list[Part]
    ) -> None:
        self._config, self._communicator, self._parts = config, communicator, parts
        spread = config.spec.parameter_device == "devices"
        self._group = communicator.on_devices if spread else communicator.on_hosts
        own = parts[communicator.rank] if communicator.rank < len(parts) else {}
        self._shard = Shard(
            config,
            own,
            communicator.device if spread else torch.device("cpu"),
            communicator.on_hosts,
        )

    def step(self, flats: list[Flat], rate: float) -> None:
        group, rank = self._group, self._communicator.rank
        wait_for(
            [dist.reduce(f.buffer, i, group=group, async_op=True) for i, f in enumerate(flats)]
        )
        self._shard.step(flats[rank] if rank < len(flats) else Flat({}), rate)
        wait_for([dist.broadcast(f.buffer, i, group, async_op=True) for i, f in enumerate(flats)])

    def fetch(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for owner, part in enumerate(self._parts):
            flat = Flat(state_shapes(part, self._config))
            flat.fill(self._shard.variables if owner == self._communicator.rank else {})
            dist.broadcast(flat.buffer, owner, self._communicator.control)
            state |= flat.views
        return state

    def store(self, state: Mapping[str, Tensor]) -> None:
        for key, variable in self._shard.variables.items():
            variable.copy_(state[key].detach())

    def stop(self) -> None:
        pass
