"""Which GPUs a program uses. CUDA's indices are not NVML's, so the answer is in UUIDs."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pynvml

from trainmark.accelerators.nvml import query_or_none
from trainmark.monitors.base import Target, Unknown, Value

_HOST_PID_NAMESPACE = 0xEFFFFFFC


def sees_host_pids() -> bool:
    """NVML lists the host's process ids, which mean nothing in a container."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
    return False


def find_handle(uuid: str) -> Any:
    """CUDA gives a MIG instance's UUID without saying that it is one."""
    handle = query_or_none(pynvml.nvmlDeviceGetHandleByUUID, uuid)
    return handle or query_or_none(
        pynvml.nvmlDeviceGetHandleByUUID, uuid.replace("GPU-", "MIG-", 1)
    )


class GpuSearch:
    def __init__(self, target: Target) -> None:
        self._target = target
        indices = range(pynvml.nvmlDeviceGetCount())
        handles = filter(
            None, (query_or_none(pynvml.nvmlDeviceGetHandleByIndex, each) for each in indices)
        )
        self._cards = {
            query_or_none(pynvml.nvmlDeviceGetUUID, handle): handle for handle in handles
        }
        self._visible = visible_cards(list(self._cards), target.environment)
        self.guessed = False  # the GPUs are those it may use, not those it was seen on
        self.why_none = "The run used no GPU."

    def in_use(self) -> list[str]:
        instances = [uuid for uuid in self._visible or [] if uuid.startswith("MIG-")]
        if (named := self._target.gpus) is not None:
            return instances[: len(named)] if instances else named
        if sees_host_pids() and not instances:
            query, ours = pynvml.nvmlDeviceGetComputeRunningProcesses, set(self._target.tree.pids)
            users = {uuid: query_or_none(query, handle) for uuid, handle in self._cards.items()}
            if None not in users.values():
                return [uuid for uuid in users if ours & {each.pid for each in users[uuid]}]
        if self._visible is None:
            self.why_none = (
                "NVML cannot tell which GPUs the program uses. Name them by UUID in "
                "CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
            )
        self.guessed = bool(self._visible)
        return self._visible or []

    def is_shared(self, handle: Any) -> Value:
        """1 if a process that is neither ours nor a partner's computes on this GPU, else 0."""
        users = [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
        ours, runs = set(self._target.tree.pids), 1 + self._target.partners
        if sees_host_pids():
            return float(len(set(users) - ours) >= runs)
        # Ids mean nothing here, but a benchmark has at most one process for each of its GPUs.
        # Any of those may be on this one, and an empty list does not even show our own.
        most = min(len(ours), len(self._target.gpus or []))
        if most and (0 < len(users) <= runs or len(users) > most * runs):
            return float(len(users) > runs)
        return Unknown("NVML cannot match GPUs to processes here.")


def visible_cards(cards: list[str], environment: Mapping[str, str]) -> list[str] | None:
    """In CUDA's order. None if it numbers the cards in a way that NVML cannot know."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return cards
    same_order = len(cards) == 1 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdigit() and not same_order:
            return None
        if entry.isdigit():
            matches = cards[int(entry) :][:1]
        elif entry.startswith("MIG-"):
            matches = [entry]
        else:
            matches = [uuid for uuid in cards if entry and uuid.startswith(entry)]
        if len(matches) != 1:  # CUDA ignores the list from its first bad entry on
            break
        found += matches
    return found
