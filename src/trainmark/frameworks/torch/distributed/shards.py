"""The master copy of some variables, on a server process or on one of the workers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator, receive_json
from trainmark.frameworks.torch.distributed.flat import Flat
from trainmark.frameworks.torch.optimizer import ARRAYS, Optimizer
from trainmark.spec import make_spec
from trainmark.spec.train import TrainSpec
from trainmark.training.config import TrainConfig
from trainmark.training.rules import RULES
from trainmark.training.trainer import make_updater
from trainmark.training.update import UPDATES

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
    prefixes = ["", *(f"{slot}/" for slot in RULES[config.spec.optimizer].slots)]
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
        updater.scales_loss, updater.over_shards = False, lambda value: _summed(value, peers)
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

    def step(self, flat: Flat, rate: float) -> None:
        """Take the averaged gradients in `flat`, and leave the new weights there."""
        self._optimizer.step(
            {name: view.to(self._device) for name, view in flat.views.items()}, rate
        )
        flat.fill(self.variables)


def serve(communicator: TorchCommunicator) -> None:
    """A server's life. Rank 0 tells it what it holds, and when to stop."""
    request = receive_json(0)
    spec, clients = make_spec("train", request["options"]), request["clients"]
    assert isinstance(spec, TrainSpec)
    config = TrainConfig(spec=spec, precision=request["precision"])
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
            state.pour(shard.variables)


def wait_for(requests: list[Any]) -> None:
    for request in requests:
        request.wait()


def _summed(value: Any, group: Any) -> Tensor:
    local = torch.as_tensor(value, dtype=torch.float32)
    total = local.to("cpu", copy=True)
    dist.all_reduce(total, group=group)
    return total.to(local.device)
