"""The Spec of `trainmark run allreduce`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from trainmark.core.errors import UsageError
from trainmark.core.options import as_items, option
from trainmark.core.reduction_spec import parse_count
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec, ReductionOptions

RANGE_FACTOR = 4


def _parse_sizes(value: object) -> tuple[int, ...]:
    sizes = []
    for part in (part for item in as_items(value) for part in str(item).split(",")):
        first, colon, last = part.partition(":")
        size, end = parse_count(first), parse_count(last if colon else first)
        if size % 4 or end % 4 or size > end:
            raise ValueError(f"sizes are multiples of 4 bytes, and a range rises; not {part!r}.")
        while size < end:
            sizes.append(size)
            size *= RANGE_FACTOR
        sizes.append(end)
    return tuple(sizes)


@dataclass(frozen=True, kw_only=True)
class TensorOptions:
    group: ClassVar[str] = "Tensors"

    model: str | None = option(
        None,
        "work",
        "Reduce tensors shaped like this built-in model's gradients. Default: resnet50.",
    )
    graph: list[Any] | None = option(None, "work", "That model, as data.", parse=list, hidden=True)
    size: tuple[int, ...] = option(
        (),
        "work",
        f"Or one tensor of so many bytes: 4M, 1k,1M, or 1k:64M in steps of ×{RANGE_FACTOR}.",
        parse=_parse_sizes,
    )


@dataclass(frozen=True, kw_only=True)
class AllReduceSpec(ReductionOptions, DistributedSpec, TensorOptions):
    """Measure the all-reduce of gradients, and check the sums."""

    benchmark: ClassVar[str] = "allreduce"

    def check_together(self) -> None:
        if self.model and self.size:
            raise UsageError("--model and --size cannot be used together.")
        if self.framework != "torch":
            raise UsageError("`run allreduce` needs --framework torch.")
        if self.each_device or (self.devices == 1 and self.hosts_count == 1):
            raise UsageError("`run allreduce` needs at least two ranks. Use --devices 2.")

    def points(self) -> list[Spec]:
        return [dataclasses.replace(self, size=(size,)) for size in self.size] or [self]

    @property
    def is_sweep(self) -> bool:
        return len(self.size) > 1
