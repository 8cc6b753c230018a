"""FSDP: each rank keeps a slice of every weight, and of its optimizer state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from trainmark.frameworks.torch.distributed.together import Together
from trainmark.frameworks.torch.network import GraphNetwork
from trainmark.timing.clocks import NoClock
from trainmark.training.rules import Arrays
from trainmark.training.update import weight_name

# Smaller parts are gathered with the rest of the model, in one message.
OWN_GROUP_ELEMENTS = 2**20


class Sharded(Together):
    splits_weights = True

    def wrap(self, module: nn.Module) -> nn.Module:
        self.waits = NoClock()  # FSDP's waits are spread through the step, out of our sight
        mesh = DeviceMesh.from_group(self.team.on_devices, self.team.device.type)
        for block in _blocks(module):
            if sum(weight.numel() for weight in block.parameters()) >= OWN_GROUP_ELEMENTS:
                fully_shard(block, mesh=mesh)
        self._root: Any = fully_shard(module, mesh=mesh)
        self._whole = dict(module.named_parameters())
        return module

    def own_part(self, weight: Any) -> Tensor:
        part: Tensor = weight.detach().to_local()
        return part

    def arrays(self, local: Arrays) -> Arrays:
        def whole_sum(part: Tensor) -> Tensor:
            total = part.sum()
            dist.all_reduce(total, group=self.team.on_devices)
            return total

        return local._replace(sum=whole_sum)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._root.set_requires_gradient_sync(False)
        yield
        self._root.set_requires_gradient_sync(True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            yield
        self._root.reshard()  # only a backward pass would, and the copy would go stale

    def gather(self, key: str) -> Tensor:
        part, whole = self.variables[key], self._whole.get(weight_name(key))
        if whole is None:
            return part
        rows = -(-len(whole) // self.team.size)
        padded = part.new_zeros(rows, *whole.shape[1:])
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in range(self.team.size)]
        dist.all_gather(parts, padded, self.team.on_devices)
        return torch.cat(parts)[: len(whole)]

    def scatter(self, key: str, value: Tensor) -> Tensor:
        if weight_name(key) not in self._whole:
            return value
        rows = -(-len(value) // self.team.size)
        return value[self.team.rank * rows :][:rows]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Parts that are called as a whole, and share no weights."""
    if isinstance(module, GraphNetwork):
        return module.separable_layers()
    lists = [
        child for child in module.children() if isinstance(child, nn.Sequential | nn.ModuleList)
    ]
    tied = len(list(module.parameters())) < len(
        list(module.named_parameters(remove_duplicate=False))
    )
    return [] if tied else [b for each in lists for b in each if not isinstance(b, nn.ModuleList)]
