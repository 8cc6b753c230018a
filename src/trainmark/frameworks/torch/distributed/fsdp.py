"""FSDP: each rank keeps a slice of every weight, and of its optimizer state."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from trainmark.frameworks.torch.distributed.strategy import DistributedStrategy
from trainmark.frameworks.torch.network import GraphNetwork
from trainmark.timing.clocks import NoClock
from trainmark.training.optimizers import Arrays, weight_name

# Smaller parts, but for repeated blocks, are gathered with the rest of the model, in one message.
OWN_GROUP_ELEMENTS = 2**20


class FSDP(DistributedStrategy):
    splits_weights = True

    def wrap(self, module: nn.Module) -> nn.Module:
        self.waits = NoClock()  # FSDP's waits are spread through the step, out of our sight
        mesh = DeviceMesh.from_group(self.communicator.on_devices, self.communicator.device.type)
        for unit in units(module):
            fully_shard(unit, mesh=mesh)
        self._root: Any = fully_shard(module, mesh=mesh)
        self._whole = dict(module.named_parameters())
        return module

    def own_part(self, weight: Any) -> Tensor:
        part: Tensor = weight.detach().to_local()
        return part

    def arrays(self, local: Arrays) -> Arrays:
        def whole_sum(part: Tensor) -> Tensor:
            total = part.sum()
            dist.all_reduce(total, group=self.communicator.on_devices)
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
        rows = -(-len(whole) // self.communicator.size)
        padded = part.new_zeros(rows, *whole.shape[1:])
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in range(self.communicator.size)]
        dist.all_gather(parts, padded, self.communicator.on_devices)
        return torch.cat(parts)[: len(whole)]

    def scatter(self, key: str, value: Tensor) -> Tensor:
        if weight_name(key) not in self._whole:
            return value
        rows = -(-len(value) // self.communicator.size)
        return value[self.communicator.rank * rows :][:rows]


def units(module: nn.Module) -> list[nn.Module]:
    """The parts that are gathered one at a time, each before any part that holds it."""
    if isinstance(module, GraphNetwork):
        return [layer for layer in module.separable_layers() if _is_large(layer)]
    uses = _uses(module.named_parameters(remove_duplicate=False))
    uses += _uses(module.named_modules(remove_duplicate=False))
    found: list[nn.Module] = []
    taken: set[nn.Parameter] = set()
    for block in _blocks(module, in_block=False):
        own = _uses(block.named_parameters(remove_duplicate=False))
        # A weight that is tied to one elsewhere stays with a part that holds both.
        is_separate = all(uses[weight] == count * uses[block] for weight, count in own.items())
        if is_separate and own.keys() - taken:
            found.append(block)
            taken |= own.keys()
    return found


def _blocks(parent: nn.Module, in_block: bool) -> Iterator[nn.Module]:
    """The repeated blocks of the outermost lists at any depth, and other parts that are large."""
    is_list = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    kinds = Counter(map(type, parent.children()))
    for name, child in parent.named_children():
        if name.endswith("experts"):  # ranks call different ones, and would wait for each other
            continue
        is_called = type(child).forward is not nn.Module.forward
        is_repeated = kinds[type(child)] > 1 and any(True for _ in child.children())
        is_block = is_called and is_repeated and is_list and not in_block
        yield from _blocks(child, in_block or is_block)
        may_be_unit = (is_list and is_repeated) if in_block else (is_list or is_repeated)
        if is_block or (is_called and may_be_unit and _is_large(child)):
            yield child


def _uses(named: Iterable[tuple[str, Any]]) -> Counter[Any]:
    return Counter(each for _, each in named)


def _is_large(module: nn.Module) -> bool:
    return sum(weight.numel() for weight in module.parameters()) >= OWN_GROUP_ELEMENTS
