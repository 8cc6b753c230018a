"""Which GPUs or cores each of this host's ranks gets."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.specs.distributed import MAX_DEVICES, DistributedSpec
from trainmark.host.cores import share_of_cores
from trainmark.host.launcher_defaults import launcher_cpus, mpirun_bound_unasked
from trainmark.machine.limits import allowed_cpus, cpu_quota, physical_cores, usable_physical_cores


class Placement(NamedTuple):
    spec: DistributedSpec  # with `devices` as a count
    variables: dict[str, str]
    turns: int  # how many devices --each-device goes through


def place(
    spec: DistributedSpec, on_gpu: bool, machine: Mapping[str, Any], inherited: Mapping[str, str]
) -> Placement:
    if mpirun_bound_unasked(inherited) and len(physical_cores()) < _share_of_launcher(
        spec, inherited
    ):
        os.sched_setaffinity(0, launcher_cpus(inherited))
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
        most = min(cores_of_this_task(spec, inherited), MAX_DEVICES)
        turns = asked if isinstance(asked, int) else most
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


def cores_of_this_task(spec: DistributedSpec, inherited: Mapping[str, str]) -> int:
    """Another launcher's tasks share its cores, whether or not it has bound them to some."""
    own = usable_physical_cores()
    return min(own, _share_of_launcher(spec, inherited)) if spec.local_size > 1 else own


def _share_of_launcher(spec: DistributedSpec, inherited: Mapping[str, str]) -> int:
    physical = len(launcher_cpus(inherited)) * len(physical_cores()) / len(allowed_cpus())
    return max(1, int(min(physical, cpu_quota() or physical) // spec.local_size))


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
