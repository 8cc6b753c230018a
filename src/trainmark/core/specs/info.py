"""The Spec of `trainmark info`."""

from dataclasses import dataclass
from typing import ClassVar

from trainmark.core.specs.base import Spec


@dataclass(frozen=True, kw_only=True)
class InfoSpec(Spec):
    benchmark: ClassVar[str] = "info"
