"""Sums of tensors over all ranks, by the algorithms and packings that the options name."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator
from trainmark.spec.notation import GPU_ALGORITHMS, SizeRange, parse_ranges
from trainmark.spec.tf_cnn_options import ReductionOptions

TRANSFER_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Reducer:
    def __init__(self, options: ReductionOptions, communicator: TorchCommunicator) -> None:
        self._options, self._communicator = options, communicator
        default = SizeRange(
            "hierarchical" if options.hierarchical_copy else "collective", 1, math.inf
        )
        self._ranges = (
            parse_ranges(options.all_reduce_spec) if options.all_reduce_spec else [default]
        )
        for algorithm, shards, _ in self._ranges:
            if algorithm in GPU_ALGORITHMS and communicator.device.type != "cuda":
                raise UsageError(f"{algorithm} needs GPUs. On CPUs use collective, xring or pscpu.")
            if algorithm.startswith("ps") and shards > communicator.size:
                raise UsageError(f"{algorithm}#{shards} needs at least {shards} ranks.")
        if options.hierarchical_copy and communicator.size < 2:
            raise UsageError("--hierarchical-copy needs at least two ranks.")

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each flat tensor with its sum over the ranks."""
        groups, turns = self._groups(tensors), itertools.count()
        joined = [group[0] if len(group) == 1 else torch.cat(group) for group in groups]
        packs = [each.to(TRANSFER_TYPES[self._options.transfer]) for each in joined]
        queued = []
        for bucket in (
            packs[0].tensor_split(self._options.repack) if self._options.repack else packs
        ):
            algorithm, shards, _ = next(each for each in self._ranges if len(bucket) <= each.limit)
            for shard in filter(len, bucket.tensor_split(shards)):
                if algorithm in ("nccl", "collective"):
                    queued.append(
                        dist.all_reduce(shard, group=self._communicator.on_devices, async_op=True)
                    )
                else:
                    ALGORITHMS[algorithm](shard, self._communicator, next(turns))
        for work in queued:
            work.wait()
        for group, pack in zip(groups, packs, strict=True):
            if pack is not group[0]:
                for tensor, part in zip(
                    group, pack.split_with_sizes(list(map(len, group))), strict=True
                ):
                    tensor.copy_(part)

    def _groups(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """The tensors that travel as one."""
        options = self._options
        if options.repack:
            return [list(tensors)]
        groups: list[list[Tensor]] = []
        for small, run in itertools.groupby(
            tensors, lambda t: t.nbytes <= (options.merge_small or 0)
        ):
            members, size = list(run), options.merge_group if small else 1
            groups += [members[start : start + size] for start in range(0, len(members), size)]
        return groups


def ring(tensor: Tensor, communicator: TorchCommunicator, turn: int) -> None:
    """Reduce-scatter, then all-gather, between neighbours. Every other ring runs the other way."""
    size, direction = communicator.size, -1 if turn % 2 else 1
    place, chunks = communicator.rank * direction % size, tensor.tensor_split(size)
    after, before = (communicator.rank + direction) % size, (communicator.rank - direction) % size
    for step in range(2 * (size - 1)):
        sent, kept = chunks[(place - step) % size], chunks[(place - step - 1) % size]
        adding = step < size - 1
        received = torch.empty_like(kept) if adding else kept
        _transfer(communicator.on_devices, sends=[(sent, after)], receives=[(received, before)])
        if adding:
            kept += received


def on_one_gpu(tensor: Tensor, communicator: TorchCommunicator, turn: int) -> None:
    _sum_on_owner(
        tensor,
        communicator.rank,
        turn % communicator.size,
        range(communicator.size),
        communicator.on_devices,
    )


def on_one_cpu(tensor: Tensor, communicator: TorchCommunicator, turn: int) -> None:
    on_host = tensor.cpu()
    _sum_on_owner(
        on_host,
        communicator.rank,
        turn % communicator.size,
        range(communicator.size),
        communicator.on_hosts,
    )
    tensor.copy_(on_host)


def hierarchical(tensor: Tensor, communicator: TorchCommunicator, turn: int) -> None:
    halves = range(communicator.size // 2), range(communicator.size // 2, communicator.size)
    leaders, own = [half[turn % len(half)] for half in halves], communicator.rank in halves[1]
    _gather(tensor, communicator.rank, leaders[own], halves[own], communicator.on_devices)
    if communicator.rank in leaders:
        _sum_on_owner(tensor, communicator.rank, leaders[0], leaders, communicator.on_devices)
    _copy_out(tensor, communicator.rank, leaders[own], halves[own], communicator.on_devices)


ALGORITHMS = {"xring": ring, "psgpu": on_one_gpu, "pscpu": on_one_cpu, "hierarchical": hierarchical}


def _sum_on_owner(tensor: Tensor, rank: int, owner: int, ranks: Sequence[int], group: Any) -> None:
    _gather(tensor, rank, owner, ranks, group)
    _copy_out(tensor, rank, owner, ranks, group)


def _gather(tensor: Tensor, rank: int, owner: int, ranks: Sequence[int], group: Any) -> None:
    if rank != owner:
        _transfer(group, sends=[(tensor, owner)])
        return
    receives = [(torch.empty_like(tensor), other) for other in ranks if other != owner]
    _transfer(group, receives=receives)
    for part, _ in receives:
        tensor += part


def _copy_out(tensor: Tensor, rank: int, owner: int, ranks: Sequence[int], group: Any) -> None:
    if rank == owner:
        _transfer(group, sends=[(tensor, other) for other in ranks if other != owner])
    else:
        _transfer(group, receives=[(tensor, owner)])


def _transfer(
    group: Any,
    sends: Sequence[tuple[Tensor, int]] = (),
    receives: Sequence[tuple[Tensor, int]] = (),
) -> None:
    operations = [
        dist.P2POp(operation, tensor, peer, group)
        for operation, pairs in ((dist.irecv, receives), (dist.isend, sends))
        for tensor, peer in pairs
        if len(tensor)
    ]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


class Flat:
    """Named tensors as views of one flat fp32 buffer, which is sent as one message."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        device: torch.device | str = "cpu",
        pinned: bool = False,
    ) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.buffer = torch.zeros(sum(sizes), device=device, pin_memory=pinned)
        self.parts = list(self.buffer.split_with_sizes(sizes))
        self.views = {
            name: part.view(tuple(shape))
            for (name, shape), part in zip(shapes.items(), self.parts, strict=False)
        }

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """A tensor that is absent, as an unused weight's gradient is, counts as zero."""
        for name, view in self.views.items():
            if name in tensors:
                view.copy_(tensors[name].detach())
            else:
                view.zero_()

    def copy_to(self, tensors: Mapping[str, Tensor]) -> None:
        for name, view in self.views.items():
            tensors[name].detach().copy_(view)
