"""Which GPUs or cores this host's ranks get, their environment variables, and their clocks."""

import contextlib
import dataclasses
import os
import platform
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainmark.accelerators.clocks import gpu_clocks
from trainmark.agent.launcher_defaults import (
    launcher_cpus,
    launcher_set_one_thread,
    mpirun_bound_unasked,
)
from trainmark.agent.request import RunRequest
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.reporter import Reporter
from trainmark.core.result import Machine, Settings
from trainmark.frameworks import FRAMEWORKS
from trainmark.machine.limits import allowed_cpus, cpu_quota, physical_cores, usable_physical_cores
from trainmark.monitors.gpu_search import visible_cards
from trainmark.spec.base import Spec
from trainmark.spec.distributed import MAX_DEVICES, DistributedSpec
from trainmark.spec.plan import Plan
from trainmark.worker.cores import share_of_cores

# A model frees and takes back the same large arrays in every step. By default glibc returns
# them to the kernel each time, and the page faults cost a fifth of the step or more.
# tcmalloc and jemalloc gain only 2% to 4% over this, which is within the noise.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

# By default an idle OpenMP thread spins for milliseconds, on a core that the loader could use.
SPIN_BRIEFLY = {"GOMP_SPINCOUNT": "10000"}


class Placement(NamedTuple):
    plan: Plan  # with this host's devices
    variables: dict[str, str]
    devices_chosen: int  # how many devices --each-device goes through


def place(
    spec: DistributedSpec, plan: Plan, on_gpu: bool, machine: Machine, inherited: Mapping[str, str]
) -> Placement:
    is_cramped = len(physical_cores()) < _share_of_launcher(plan, inherited)
    if is_cramped and mpirun_bound_unasked(inherited):
        os.sched_setaffinity(0, launcher_cpus(inherited))
    links_devices = spec.benchmark == "allreduce" or (spec.benchmark == "bandwidth" and on_gpu)
    wants_all = spec.each_device or (links_devices and plan.hosts_count == 1)
    asked = len(spec.gpus) or spec.devices or ("all" if wants_all else 1)
    variables: dict[str, str] = {}
    if on_gpu and (asked != 1 or spec.gpus or plan.local_size > 1):
        chosen = _choose_gpus(plan, asked, visible_gpus(machine, inherited))
        count = len(chosen)
        chosen = chosen if plan.device_index is None else [chosen[plan.device_index]]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    else:
        most = min(cores_of_this_task(plan, inherited), MAX_DEVICES)
        count = asked if isinstance(asked, int) else most
        if asked == "all" and spec.benchmark == "allreduce":
            count = max(count, 2)
    plan = dataclasses.replace(
        plan,
        devices=1 if spec.each_device else count,
        gpus=spec.gpus[plan.device_index or 0 :][:1] if spec.each_device else spec.gpus,
    )
    if plan.device_index is not None and not on_gpu and count > 1:
        if not (cores := share_of_cores(plan.device_index, count)):
            raise UsageError(f"--each-device needs {count} cores of its own to share out.")
        os.sched_setaffinity(0, cores)
    if plan.is_distributed(spec):  # a rank must know its kind of device before it joins the others
        plan = dataclasses.replace(plan, device="gpu" if on_gpu else "cpu")
    return Placement(plan, variables, count)


def cores_of_this_task(plan: Plan, inherited: Mapping[str, str]) -> int:
    """Another launcher's tasks share its cores, whether or not it has bound them to some."""
    own = usable_physical_cores()
    return min(own, _share_of_launcher(plan, inherited)) if plan.local_size > 1 else own


def _share_of_launcher(plan: Plan, inherited: Mapping[str, str]) -> int:
    physical = len(launcher_cpus(inherited)) * len(physical_cores()) / len(allowed_cpus())
    return max(1, int(min(physical, cpu_quota() or physical) // plan.local_size))


def visible_gpus(machine: Machine, inherited: Mapping[str, str]) -> list[str]:
    """By UUID where we can, since CUDA may number GPUs otherwise than nvidia-smi does."""
    if (listed := inherited.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each.strip() for each in listed.split(",") if each.strip() not in ("", "-1")]
    return [str(card.uuid) for card in machine.gpus]


def _choose_gpus(plan: Plan, asked: int | str, visible: list[str]) -> list[str]:
    count = asked if isinstance(asked, int) else max(1, len(visible) // plan.local_size)
    # Another launcher may already have given each of its tasks its own GPUs.
    first = 0 if len(visible) == count else plan.local_rank * count
    indices = plan.gpus or range(first, first + count)
    if max(indices) >= len(visible):
        raise UsageError(
            f"That needs {max(indices) + 1} GPU(s), but {len(visible)} are visible here."
        )
    return [visible[index] for index in indices]


def added_variables(
    spec: Spec, plan: Plan, inherited: Mapping[str, str], on_gpu: bool
) -> dict[str, str]:
    """What trainmark sets. Options override the environment; the tuned preset never does."""
    framework, tuned = FRAMEWORKS[spec.framework], dict[str, str]()
    threads, shared = _threads_of_a_rank(spec, plan, inherited)
    if "OMP_NUM_THREADS" not in spec.env and launcher_set_one_thread(inherited):
        inherited = {name: value for name, value in inherited.items() if name != "OMP_NUM_THREADS"}
        tuned["OMP_NUM_THREADS"] = str(threads)
    named = any(name in inherited for name in framework.thread_variables)
    if (spec.preset == "tuned" or shared) and not named:
        tuned.update(dict.fromkeys(framework.thread_variables, str(threads)))
    if spec.preset == "tuned":
        tuned.update(framework.tuned_environment)
        if not on_gpu and spec.runs_model and platform.libc_ver()[0] == "glibc":
            tuned.update(KEEP_FREED_MEMORY)
        if not on_gpu and _loads_beside_openmp(spec) and "OMP_WAIT_POLICY" not in inherited:
            tuned.update(SPIN_BRIEFLY)
    default = None if "bf16" in framework.precisions["gpu"] else "fp32"
    if on_gpu and (getattr(spec, "precision", None) or default) == "fp32":
        tuned["NVIDIA_TF32_OVERRIDE"] = "0"  # no NVIDIA library may round fp32 to TF32
    added = {name: value for name, value in tuned.items() if name not in inherited}
    if spec.threads:
        added.update(dict.fromkeys(framework.thread_variables, str(spec.threads)))
    if plan.device == "cpu":
        added["CUDA_VISIBLE_DEVICES"] = ""
        if spec.framework == "jax":
            added["JAX_PLATFORMS"] = "cpu"
    return added


def _loads_beside_openmp(spec: Spec) -> bool:
    return spec.framework == "torch" and spec.runs_model and bool(getattr(spec, "data", None))


def _threads_of_a_rank(spec: Spec, plan: Plan, inherited: Mapping[str, str]) -> tuple[int, bool]:
    """And whether it shares the cores with other ranks."""
    ranks = plan.devices if FRAMEWORKS[spec.framework].threads_per_device else 1
    return max(1, cores_of_this_task(plan, inherited) // ranks), ranks * plan.local_size > 1


@contextlib.contextmanager
def setting_clocks(
    spec: Spec, request: RunRequest, machine: Machine, report: Reporter
) -> Iterator[None]:
    if len({card.name for card in machine.gpus}) == 1:
        # CUDA numbers cards by speed, and promises no order among equals.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    memory, graphics = map(int, str(spec.gpu_clocks).split(","))
    uuids = cards_used(spec, request, machine, {**os.environ, **spec.env})
    with gpu_clocks(uuids, (memory, graphics), report.note) as kinds:
        report.emit(Facts(settings=Settings(gpu_clock_kinds=kinds)))
        yield


def cards_used(
    spec: Spec, request: RunRequest, machine: Machine, environment: dict[str, str]
) -> list[str]:
    """By UUID. A watched program may use any that it sees."""
    cards, chosen = [str(card.uuid) for card in machine.gpus], {}
    if isinstance(spec, DistributedSpec) and cards:
        chosen = place(spec, request.plan, True, machine, environment).variables
    all_visible = chosen or request.runs_user_program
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
