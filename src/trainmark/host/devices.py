"""Which GPUs or cores each of this host's ranks gets."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil

from trainmark.core.errors import UsageError
from trainmark.core.specs.distributed import MAX_DEVICES, DistributedSpec
from trainmark.host.cores import share_of_cores
from trainmark.machine.limits import usable_physical_cores


class Placement(NamedTuple):
    spec: DistributedSpec  # with `devices` as a count
    variables: dict[str, str]
    turns: int  # how many devices --each-device goes through


def place(
    spec: DistributedSpec, on_gpu: bool, machine: Mapping[str, Any], inherited: Mapping[str, str]
) -> Placement:
    links_devices = spec.benchmark == "allreduce" or (spec.benchmark == "bandwidth" and on_gpu)
    wants_all = spec.each_device or (links_devices and spec.hosts_count == 1)
    asked = len(spec.gpus) or spec.devices or ("all" if wants_all else 1)
    variables: dict[str, str] = {}
    if on_gpu and (asked != 1 or spec.gpus or spec.local_size > 1):
        chosen = _choose_gpus(spec, asked, visible_gpus(machine, inherited))
        turns = len(chosen)
        chosen = chosen if spec.device_index is None else [chosen[spec.device_index]]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    else:
        turns = asked if isinstance(asked, int) else min(cores_of_this_task(spec), MAX_DEVICES)
        if asked == "all" and spec.benchmark == "allreduce":
            turns = max(turns, 2)
    placed = dataclasses.replace(
        spec,
        devices=1 if spec.each_device else turns,
        gpus=spec.gpus[spec.device_index or 0 :][:1] if spec.each_device else spec.gpus,
    )
    if spec.device_index is not None and not on_gpu and turns > 1:
        if not (cores := share_of_cores(spec.device_index, turns)):
            raise UsageError(f"--each-device needs {turns} cores of its own to share out.")
        os.sched_setaffinity(0, cores)
    if placed.needs_team:  # every rank must know its kind of device before it meets the others
        device: Any = "gpu" if on_gpu else "cpu"
        placed = dataclasses.replace(placed, device=device)
    return Placement(placed, variables, turns)


def cores_of_this_task(spec: DistributedSpec) -> int:
    """Another launcher's tasks share the machine, whether or not it has bound them to cores."""
    share = (psutil.cpu_count(logical=False) or os.cpu_count() or 1) // spec.local_size
    return (
        max(1, min(usable_physical_cores(), share))
        if spec.local_size > 1
        else usable_physical_cores()
    )


def visible_gpus(machine: Mapping[str, Any], inherited: Mapping[str, str]) -> list[str]:
    """By UUID where we can, since CUDA may number GPUs otherwise than nvidia-smi does."""
    if (listed := inherited.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each.strip() for each in listed.split(",") if each.strip() not in ("", "-1")]
    return [card["uuid"] for card in machine["gpus"]]


def _choose_gpus(spec: DistributedSpec, asked: int | str, visible: list[str]) -> list[str]:
    count = asked if isinstance(asked, int) else max(1, len(visible) // spec.local_size)
    # Another launcher may already have given each of its tasks its own GPUs.
    first = 0 if len(visible) == count else spec.local_rank * count
    indices = spec.gpus or range(first, first + count)
    if max(indices) >= len(visible):
        raise UsageError(
            f"That needs {max(indices) + 1} GPU(s), but {len(visible)} are visible here."
        )
    return [visible[index] for index in indices]
