"""The Spec of `trainmark run allreduce`."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from trainmark.core.errors import UsageError
from trainmark.core.options import option
from trainmark.core.sizes import NOTATION, parse_bytes
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec, ReductionOptions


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
        f"Or one tensor of so many bytes: {NOTATION}.",
        parse=partial(parse_bytes, multiple=4),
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
        return len(self.size) > 1 or super().is_sweep
