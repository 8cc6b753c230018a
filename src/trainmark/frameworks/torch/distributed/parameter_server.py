"""Strategies in which the master weights and the optimizer live in shards, apart from the model."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.distributed.flat import Flat
from trainmark.frameworks.torch.distributed.shards import Part, Weight, weight_shapes
from trainmark.frameworks.torch.distributed.strategy import DistributedStrategy
from trainmark.frameworks.torch.distributed.transports import AmongWorkers, Servers, Transport
from trainmark.training.balance import balance
from trainmark.training.trainer import State
from trainmark.training.update import STAGED, UPDATES, Variables, weight_name


class ParameterServer(DistributedStrategy):
    holds_slots = False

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
    def update(self, rate: float) -> None:
        gradients = self._unscaled(self.take_gradients())
        if gradients is None:
            return
        with self.waiting():  # copies to and from the host are part of the exchange
            for flat in self._flats:
                flat.fill(gradients)
                if not self.spec.asynchronous:
                    flat.buffer /= self.communicator.size
            if self.spec.staged:
                self.settle()
                self.in_background(partial(self._transport.step, self._flats, rate))
                self._flats, self._coming = self._coming, self._flats
            else:
                self._transport.step(self._flats, rate)
            for flat in self._flats:
                flat.pour(self.weights)

    def _unscaled(self, gradients: Variables) -> Variables | None:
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
        """Score the master weights, which a worker's may trail."""
        self.settle()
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
        self.settle()
        state = {key: value.clone().numpy() for key, value in self._transport.fetch().items()}
        for name, weight in self.weights.items() if self.spec.staged else ():
            state[STAGED + name] = weight.detach().float().contiguous().cpu().numpy().copy()
        return state

    def load(self, state: State) -> None:
        """The model already holds the weights of `state`."""
        master = {**self.weights, UPDATES: self.variables[UPDATES]}
        for key, fill in self.updater.first_slots().items():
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
        self.settle()
        self._transport.stop()
