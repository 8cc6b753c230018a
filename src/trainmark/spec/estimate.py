"""The Spec of `trainmark plan`: a training run to trace, and the device that it should fit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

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
