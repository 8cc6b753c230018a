"""The options that say where a run happens: SSH hosts and container images."""

from dataclasses import dataclass
from typing import ClassVar

from trainmark.core.options import POSITIVE, option


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    group: ClassVar[str] = "Targets"

    host: tuple[str, ...] = option((), "placement", "Run on [USER@]HOST over SSH. Repeatable.")
    ssh_option: tuple[str, ...] = option(
        (), "placement", "An option for ssh, as in Port=2222. Repeatable."
    )
    each: bool = option(False, "placement", "Run on every host by itself, all at once.")
    image: str | None = option(None, "placement", "Run in this container image.")
    price_per_hour: float | None = option(
        None, "placement", "What one host costs an hour, for the cost of its samples.", POSITIVE
    )
