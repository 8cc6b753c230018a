"""FSDP and tensor parallelism: each rank keeps a slice of the weights and their optimizer state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.blocks import is_large, sharding_units
from trainmark.frameworks.torch.distributed import tensor_parallel
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator
from trainmark.frameworks.torch.distributed.strategy import DistributedStrategy
from trainmark.frameworks.torch.language import LanguageModel
from trainmark.frameworks.torch.network import GraphNetwork
from trainmark.frameworks.torch.trainer import HALF_TYPES
from trainmark.timing.clocks import Clock, NoClock
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Arrays, weight_name

# Where a step packs FSDP's messages and waits for them. PyTorch has no public hooks there.
_WAITS = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")


class FSDP(DistributedStrategy):
    splits_weights = True

    def __init__(self, config: TrainConfig, communicator: TorchCommunicator, waits: Clock) -> None:
        spec, plan, ranks = config.spec, config.plan, config.spec.tensor_parallel
        # The all-reduces of tensor parallelism are inside the compiled blocks, out of sight.
        super().__init__(config, communicator, waits if ranks == 1 else NoClock())
        per_host = plan.devices * plan.local_size
        shards = {"sharded": communicator.size, "hybrid_sharded": per_host}.get(
            spec.strategy, ranks
        )
        if communicator.size % shards:
            raise UsageError("--strategy hybrid_sharded needs as many devices on every host.")
        self._mesh = communicator.device_mesh(
            replicate=communicator.size // shards, shard=shards // ranks, tensor=ranks
        )
        # Other models may have batch norms, whose weights must stay in fp32.
        half = HALF_TYPES.get(config.precision) if config.language_model else None
        self._policy = MixedPrecisionPolicy(half, half and torch.float32)
        self._root: Any = None
        self._is_waiting = False

    def shard(self, part: nn.Module, styles: dict[str, str]) -> None:
        mesh = self._mesh
        if styles:
            tensor_parallel.split_block(part, styles, mesh["tensor"])
        if self.spec.shards or self.config.data_parallel_size > 1:
            mesh = mesh["replicate", "shard"] if mesh.size(0) > 1 else mesh["shard"]
            fully_shard(part, mesh=mesh, mp_policy=self._policy)
            self._time_waits(part)

    def wrap(self, module: nn.Module) -> nn.Module:
        units = []
        if isinstance(module, GraphNetwork):
            units = [layer for layer in module.separable_layers() if is_large(layer)]
        elif not isinstance(module, LanguageModel):
            units = sharding_units(module)
        elif self.spec.tensor_parallel > 1:
            tensor_parallel.split_vocabulary(module, self._mesh["tensor"])
        for unit in (*units, module):
            self.shard(unit, {})
        self._root = module if isinstance(module, FSDPModule) else None
        return module

    def _time_waits(self, part: nn.Module) -> None:
        state = vars(fully_shard.state(part))  # type: ignore[attr-defined]
        for group in filter(
            None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
        ):
            for name in _WAITS:
                setattr(group, name, self._timed(getattr(group, name)))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self._is_waiting:
                return call(*arguments)
            self._is_waiting = True
            with self.waiting():
                result = call(*arguments)
            self._is_waiting = False
            return result

        return timed

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def take_gradients(self) -> dict[str, Tensor]:
        weight: Any
        for weight in self.weights.values():
            # Each rank has only its share of the gradient of a weight that they all hold whole.
            if isinstance(weight.grad, DTensor) and weight.grad.placements != weight.placements:
                weight.grad = weight.grad.redistribute(placements=weight.placements)
        return super().take_gradients()

    def arrays(self, local: Arrays) -> Arrays:
        def whole_sum(part: Tensor) -> Tensor:
            return self._sum_over_ranks(part.sum()) / self._mesh.size(0)

        return local._replace(sum=whole_sum)

    def gradient_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        by_copies: dict[int, list[Tensor]] = {}
        for name, gradient in gradients.items():
            by_copies.setdefault(self._copies(self.weights[name]), []).append(gradient)
        norm = torch.nn.utils.get_total_norm
        squares = [norm(own).square() / copies for copies, own in by_copies.items()]
        return self._sum_over_ranks(torch.stack(squares).sum()).sqrt()

    def _copies(self, weight: Tensor) -> int:
        """How many ranks hold the same slice."""
        copies = self.communicator.size
        for axis, placement in enumerate(getattr(weight, "placements", ())):
            copies //= 1 if placement.is_replicate() else weight.device_mesh.size(axis)  # type: ignore[attr-defined]
        return copies

    def _sum_over_ranks(self, value: Tensor) -> Tensor:
        dist.all_reduce(value, group=self.communicator.on_devices)
        return value

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        # A language model's gradients are scattered for every batch: whole, they may not fit.
        name = "all_reduce" if self.config.language_model else "gradient_sync"
        set_required = getattr(self._root, f"set_requires_{name}", lambda _: None)
        set_required(False)
        yield
        set_required(True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        waits, self.waits = self.waits, NoClock()
        with super().evaluating():
            yield
        self.waits = waits
        if self._root:
            self._root.reshard()  # only a backward pass would, and the copy would go stale

    def distributed(self, key: str) -> Tensor:
        """A variable as a DTensor that shares its memory, if it is split."""
        part, whole = self.variables[key], self.parameters.get(weight_name(key))
        if not isinstance(whole, DTensor):
            return part
        return DTensor.from_local(
            part, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
        )

    def gather(self, key: str) -> Tensor:
        variable = self.distributed(key)
        return variable.full_tensor() if isinstance(variable, DTensor) else variable

    def scatter(self, key: str, value: Tensor) -> Tensor:
        if not isinstance(whole := self.parameters.get(weight_name(key)), DTensor):
            return value
        mesh, placements = whole.device_mesh, whole.placements
        return distribute_tensor(value, mesh, placements, src_data_rank=None).to_local()
