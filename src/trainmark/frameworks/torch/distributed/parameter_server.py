"""Strategies in which the master weights and the optimizer live in shards, apart from the model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.distributed.communicator import (
    TorchCommunicator,
    receive_json,
    send_json,
)
from trainmark.frameworks.torch.distributed.reductions import Flat
from trainmark.frameworks.torch.distributed.strategy import DistributedStrategy
from trainmark.frameworks.torch.optimizer import ARRAYS, Optimizer
from trainmark.spec import make_spec
from trainmark.spec.train import TrainSpec
from trainmark.training.balance import balance
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import OPTIMIZERS, STAGED, UPDATES, Variables, weight_name
from trainmark.training.trainer import State, make_updater

STEP, FETCH, STORE, STOP = range(4)
# A command comes from any rank, so it must not be mistaken for that rank's gradients.
COMMAND_TAG = 1


class Weight(NamedTuple):
    shape: list[int]
    is_norm: bool
    is_half: bool


Part = Mapping[str, Weight]


def weight_shapes(part: Part) -> dict[str, list[int]]:
    return {name: weight.shape for name, weight in part.items()}


def state_shapes(part: Part, config: TrainConfig) -> dict[str, list[int]]:
    prefixes = ["", *(f"{kind}/" for kind in OPTIMIZERS[config.optimizer].optimizer_state)]
    shapes = {prefix + name: weight.shape for prefix in prefixes for name, weight in part.items()}
    return shapes | {UPDATES: []}


class Shard:
    def __init__(self, config: TrainConfig, part: Part, device: torch.device, peers: Any) -> None:
        """`peers` is the group of all the shards, over which a gradient's norm is taken."""
        config = dataclasses.replace(config, compile=False)
        updater = make_updater(
            ARRAYS, config, {name: weight.is_norm for name, weight in part.items()}
        )
        # Workers undo the loss scale and, when they are asynchronous, clip.
        updater.clips &= not config.spec.asynchronous
        updater.scales_loss = False
        updater.gradient_norm = lambda gradients: _sum_over(
            sum((g * g).sum() for g in gradients.values()), peers
        ).sqrt()
        self.variables = {
            key: torch.zeros(
                shape,
                device=device,
                dtype=torch.half if key in part and part[key].is_half else torch.float,
            )
            for key, shape in state_shapes(part, config).items()
        }
        self._device = device
        self._optimizer = Optimizer(updater, self.variables)

    def step(self, flat: Flat, lr: float) -> None:
        """Take the averaged gradients in `flat`, and leave the new weights there."""
        self._optimizer.step({name: view.to(self._device) for name, view in flat.views.items()}, lr)
        flat.fill(self.variables)


def serve(communicator: TorchCommunicator) -> None:
    """A parameter server's main loop. Rank 0 sends it its variables, and the command to stop."""
    request = receive_json(0)
    spec, clients = make_spec("train", request["options"]), request["clients"]
    assert isinstance(spec, TrainSpec)
    config = TrainConfig(
        spec=spec, precision=request["precision"], language_model=request["language_model"]
    )
    part = {name: Weight(*weight) for name, weight in request["part"].items()}
    shard, command = (
        Shard(config, part, communicator.device, communicator.servers),
        torch.zeros(2, dtype=torch.float64),
    )
    flat = Flat(weight_shapes(part))
    others = [] if spec.asynchronous else [torch.empty_like(flat.buffer) for _ in clients[1:]]
    while (sender := dist.recv(command, tag=COMMAND_TAG)) >= 0 and command[0] != STOP:
        if command[0] == STEP:
            ranks = [sender] if spec.asynchronous else clients
            wait_for(
                [dist.irecv(*pair) for pair in zip([flat.buffer, *others], ranks, strict=True)]
            )
            for other in others:
                flat.buffer += other
            shard.step(flat, command[1].item())
            wait_for([dist.isend(flat.buffer, rank) for rank in ranks])
            continue
        state = Flat(state_shapes(part, config))
        if command[0] == FETCH:
            state.fill(shard.variables)
            dist.send(state.buffer, sender)
        else:
            dist.recv(state.buffer, sender)
            state.copy_to(shard.variables)


def wait_for(requests: list[Any]) -> None:
    for request in requests:
        request.wait()


def _sum_over(value: Any, group: Any) -> Tensor:
    local = torch.as_tensor(value, dtype=torch.float32)
    total = local.to("cpu", copy=True)
    dist.all_reduce(total, group=group)
    return total.to(local.device)


class Transport(Protocol):
    """Every worker makes each call."""

    def step(self, flats: list[Flat], lr: float) -> None:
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
            options: dict[str, Any] = {
                "options": config.spec.to_record(),
                "precision": config.precision,
            }
            options["language_model"] = config.language_model
            send_json(options | {"part": part, "clients": self._clients}, server)

    def _command(self, server: int, command: int, lr: float = 0.0) -> None:
        dist.send(torch.tensor([command, lr], dtype=torch.float64), server, tag=COMMAND_TAG)

    def step(self, flats: list[Flat], lr: float) -> None:
        communicator = self._communicator
        if communicator.within_host:
            self._within_host(flats, dist.reduce)
        pairs = [(flat.buffer, server) for flat, server in zip(flats, self._parts, strict=True)]
        if self._config.spec.asynchronous:
            for buffer, server in pairs:  # in one order, or two workers could each hold one up
                self._command(server, STEP, lr)
                dist.send(buffer, server)
                dist.recv(buffer, server)
        elif communicator.rank in self._clients:
            for server in self._parts if communicator.rank == 0 else ():
                self._command(server, STEP, lr)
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
                self._command(server, FETCH)
                dist.recv(flat.buffer, server)
            dist.broadcast(flat.buffer, 0, self._communicator.control)
            state |= flat.views
        return state

    def store(self, state: Mapping[str, Tensor]) -> None:
        for server, part in self._parts.items() if self._communicator.rank == 0 else ():
            flat = Flat(state_shapes(part, self._config))
            flat.fill(state)
            self._command(server, STORE)
            dist.send(flat.buffer, server)
        self._communicator.exchange(None)

    def stop(self) -> None:
        self._communicator.exchange(None)
        for server in self._parts if self._communicator.rank == 0 else ():
            self._command(server, STOP)


class AmongWorkers:
    """Rank i holds part i: one part on rank 0's CPU, or one on each rank's device."""

    def __init__(
        self, config: TrainConfig, communicator: TorchCommunicator, parts: list[Part]
    ) -> None:
        self._config, self._communicator, self._parts = config, communicator, parts
        on_devices = config.spec.parameter_device == "devices"
        self._group = communicator.on_devices if on_devices else communicator.on_hosts
        own = parts[communicator.rank] if communicator.rank < len(parts) else {}
        self._shard = Shard(
            config,
            own,
            communicator.device if on_devices else torch.device("cpu"),
            communicator.on_hosts,
        )

    def step(self, flats: list[Flat], lr: float) -> None:
        group, rank = self._group, self._communicator.rank
        wait_for(
            [dist.reduce(f.buffer, i, group=group, async_op=True) for i, f in enumerate(flats)]
        )
        self._shard.step(flats[rank] if rank < len(flats) else Flat({}), lr)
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


class ParameterServer(DistributedStrategy):
    holds_optimizer_state = False

    def begin(self) -> None:
        spec, weights = self.spec, self.weights
        count = self.config.server_count or (
            self.communicator.size if spec.parameter_device == "devices" else 1
        )
        if self.config.server_count > len(weights):
            raise UsageError(f"{spec.model} has {len(weights)} variables for {count} servers.")
        described = {
            name: Weight(list(each.shape), self.updater.is_norm[name], each.dtype == torch.half)
            for name, each in weights.items()
        }
        groups = balance({name: each.numel() for name, each in weights.items()}, count)
        parts: list[Part] = [{name: described[name] for name in names} for names in groups if names]
        transport = Servers if self.config.server_count else AmongWorkers
        self._transport: Transport = transport(self.config, self.communicator, parts)
        device = self.communicator.device if spec.parameter_device == "devices" else "cpu"
        pinned = device == "cpu" and self.config.device == "gpu"
        self._flats = [Flat(weight_shapes(part), device, pinned) for part in parts]
        # When staged, these hold the weights that are on their way while the others are filled.
        self._coming = [Flat(weight_shapes(part), device, pinned) for part in parts if spec.staged]
        self.load({})

    @torch.no_grad()
    def update(self, lr: float) -> None:
        gradients = self._unscale(self.take_gradients())
        if gradients is None:
            return
        with self.waiting():  # copies to and from the host are part of the exchange
            for flat in self._flats:
                flat.fill(gradients)
                if not self.spec.asynchronous:
                    flat.buffer /= self.communicator.size
            if self.spec.staged:
                self.wait_for_background()
                self.in_background(partial(self._transport.step, self._flats, lr))
                self._flats, self._coming = self._coming, self._flats
            else:
                self._transport.step(self._flats, lr)
            for flat in self._flats:
                flat.copy_to(self.weights)

    def _unscale(self, gradients: Variables) -> Variables | None:
        """None if the step is skipped. They are about to go to the host, so looking is free."""
        updater, variables = self.updater, self.variables
        gradients, finite = updater.unscale(variables, gradients)
        if finite is not None and not self.spec.asynchronous:
            everywhere = finite.to("cpu", torch.int32)
            dist.all_reduce(everywhere, dist.ReduceOp.MIN, self.communicator.control)
            finite = everywhere.to(finite.device, torch.bool)
        for key, value in updater.counters(variables, finite).items():
            variables[key].copy_(value)
        if finite is not None and not finite:
            return None
        return updater.clip(variables, gradients) if self.spec.asynchronous else gradients

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluate the master weights, which a worker's may trail."""
        self.wait_for_background()
        master, own = (
            self._transport.fetch(),
            {n: w.detach().clone() for n, w in self.weights.items()},
        )
        self._set_weights(master)
        with super().evaluating():
            yield
        self._set_weights(own)

    def _set_weights(self, values: Variables) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(values[name])

    def extra_state(self) -> State:
        self.wait_for_background()
        state = {key: value.clone().numpy() for key, value in self._transport.fetch().items()}
        for name, weight in self.weights.items() if self.spec.staged else ():
            state[STAGED + name] = weight.detach().float().contiguous().cpu().numpy().copy()
        return state

    def load(self, state: State) -> None:
        """The model already holds the weights of `state`."""
        master = {**self.weights, UPDATES: self.variables[UPDATES]}
        for key, fill in self.updater.initial_optimizer_state().items():
            shape = self.weights[weight_name(key)].shape
            master[key] = (
                torch.from_numpy(state[key]) if key in state else torch.tensor(fill).expand(shape)
            )
        self._transport.store(master)
        for flat in self._coming:
            flat.fill(self.weights)
        if self.spec.staged and all(STAGED + name in state for name in self.weights):
            self._set_weights(
                {name: torch.from_numpy(state[STAGED + name]) for name in self.weights}
            )

    def finish(self) -> None:
        self.wait_for_background()
        self._transport.stop()
