"""--gpu-clocks in the agent: which cards the run will use, and their clocks while it lasts."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.core.specs.watch import WatchSpec
from trainmark.host.devices import place
from trainmark.machine.gpu_clocks import holding
from trainmark.machine.monitors.gpu_search import visible_cards


@contextlib.contextmanager
def setting_clocks(
    clocks: str, spec: Spec, machine: Mapping[str, Any], report: Reporter
) -> Iterator[None]:
    if len({card["name"] for card in machine["gpus"]}) == 1:
        # CUDA numbers cards by speed, and promises no order among equals.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    memory, graphics = map(int, clocks.split(","))
    uuids = cards_used(spec, machine, {**os.environ, **spec.env})
    with holding(uuids, (memory, graphics), report.note) as kinds:
        report.emit("facts", settings={"gpu_clock_kinds": kinds})
        yield


def cards_used(spec: Spec, machine: Mapping[str, Any], environment: dict[str, str]) -> list[str]:
    """By UUID. A watched program may use any that it sees."""
    cards, chosen = [card["uuid"] for card in machine["gpus"]], {}
    if isinstance(spec, DistributedSpec) and cards:
        chosen = place(spec, True, machine, environment).variables
    all_visible = chosen or isinstance(spec, WatchSpec)
    first = {} if all_visible else {"CUDA_VISIBLE_DEVICES": "0"}
    visible = visible_cards(cards, first | environment | chosen) if cards else []
    if visible is None:
        raise UsageError(
            "--gpu-clocks cannot tell which GPUs the run uses. Name them by UUID in "
            "CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    if not visible:
        raise UsageError("--gpu-clocks needs a GPU, and none is visible here.")
    if any(uuid.startswith("MIG-") for uuid in visible):
        raise UsageError(
            "--gpu-clocks would change the whole card, which other MIG instances share."
        )
    return visible if all_visible else visible[:1]
