"""`trainmark plan`'s Spec, which has a run to trace and a device to fit, and its answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from trainmark.core.events import Event
from trainmark.spec.base import NO_PAIRS, Spec
from trainmark.spec.options import option

_UNITS = {"": 2**30, "g": 2**30, "gb": 2**30, "gib": 2**30, "m": 2**20, "mb": 2**20, "mib": 2**20}


def _parse_memory(value: object) -> str:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _UNITS or not 0 < float(found[1]) * _UNITS[found[2]] < 2**46:
        raise ValueError(f"expected a size such as 80GiB, not {value!r}.")
    return f"{float(found[1]) * _UNITS[found[2]] / 2**20:f}MiB"


@dataclass(frozen=True, kw_only=True)
class CardOptions:
    group: ClassVar[str] = "GPU to fit"

    gpu_model: str | None = option(
        None, "work", "The GPU to plan for, such as H100. Default: this machine's device."
    )
    gpu_memory: str | None = option(
        None, "work", "Memory of each GPU, such as 80GiB, for any other card.", parse=_parse_memory
    )

    @property
    def gpu_bytes(self) -> int | None:
        return round(float(self.gpu_memory[:-3]) * 2**20) if self.gpu_memory else None


@dataclass(frozen=True, kw_only=True)
class EstimateSpec(Spec, CardOptions):
    benchmark: ClassVar[str] = "plan"

    model: str = option("", "work", "The model, so that its file is staged.", hidden=True)
    training: Mapping[str, Any] = option(
        NO_PAIRS, "work", "The options of the run.", parse=dict, hidden=True
    )


@dataclass(frozen=True, kw_only=True)
class MemoryParts:
    """One device's bytes. Not all parts are at their largest when the total is."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # with gathered weights and other temporary buffers
    total: int


@dataclass(frozen=True, kw_only=True)
class StepEstimate(Event):
    """What `trainmark plan` found."""

    kind = "plan"
    memory: MemoryParts
    device_name: str | None
    device_memory: int
    usable_memory: int
    fits: bool
    largest_batch_size: int | None  # 0 if none fits; None if the model's batch is fixed
    parameters: int
    trainable_parameters: int
    flops_per_token: int | None
    flops_per_step: int | None  # of the whole job
    bytes_exchanged: int  # that one device sends in a step
