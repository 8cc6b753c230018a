"""The Spec of one framework's part in `trainmark verify`."""

from dataclasses import dataclass
from typing import ClassVar

from trainmark.core.options import option
from trainmark.core.specs.train import TrainSpec


@dataclass(frozen=True, kw_only=True)
class VerifySpec(TrainSpec):
    benchmark: ClassVar[str] = "verify"

    exchange: str = option(".", "placement", "The folder of the reference's arrays.", hidden=True)
    reference: bool = option(False, "work", "Write those arrays instead of comparing.", hidden=True)
