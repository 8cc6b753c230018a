"""The option that sets GPU clocks."""

import re
from dataclasses import dataclass
from typing import ClassVar

from trainmark.core.options import Needs, as_items, option


def _parse_clocks(value: object) -> str:
    text = ",".join(map(str, as_items(value)))
    if not (found := re.fullmatch(r"\s*([1-9][0-9]{1,4})\s*,\s*([1-9][0-9]{1,4})\s*", text)):
        raise ValueError(f"expected MEMORY,GRAPHICS in MHz, as in 877,1312, not {text!r}.")
    return f"{found[1]},{found[2]}"


@dataclass(frozen=True, kw_only=True)
class ClockOptions:
    group: ClassVar[str] = "Machine and environment"

    gpu_clocks: str | None = option(
        None,
        "setting",
        "Set the GPUs' clocks to MEMORY,GRAPHICS MHz during the run, which takes root.",
        parse=_parse_clocks,
        needs=Needs("a GPU", lambda spec: spec.device != "cpu"),
    )
