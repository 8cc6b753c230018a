"""The environment variables that a worker starts with."""

import platform
from collections.abc import Mapping

from trainmark.core.specs.base import Spec
from trainmark.core.specs.distributed import DistributedSpec
from trainmark.frameworks import FRAMEWORKS
from trainmark.host.devices import cores_of_this_task
from trainmark.host.launcher_defaults import launcher_set_one_thread
from trainmark.machine.limits import usable_physical_cores

# A model frees and takes back the same large arrays in every step. By default glibc returns
# them to the kernel each time, and the page faults cost a fifth of the step or more.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

# By default an idle OpenMP thread spins for milliseconds, on a core that the loader could use.
SPIN_BRIEFLY = {"GOMP_SPINCOUNT": "10000"}


def added_variables(spec: Spec, inherited: Mapping[str, str], on_gpu: bool) -> dict[str, str]:
    """What trainmark sets. Options override the environment; the tuned preset never does."""
    framework, tuned = FRAMEWORKS[spec.framework], dict[str, str]()
    threads, shared = _threads_of_a_rank(spec, inherited)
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
    if spec.device == "cpu":
        added["CUDA_VISIBLE_DEVICES"] = ""
        if spec.framework == "jax":
            added["JAX_PLATFORMS"] = "cpu"
    return added


def _loads_beside_openmp(spec: Spec) -> bool:
    return spec.framework == "torch" and spec.runs_model and bool(getattr(spec, "data", None))


def _threads_of_a_rank(spec: Spec, inherited: Mapping[str, str]) -> tuple[int, bool]:
    """And whether it shares the cores with other ranks."""
    if not isinstance(spec, DistributedSpec):
        return usable_physical_cores(), False
    ranks = spec.device_count if FRAMEWORKS[spec.framework].threads_per_device else 1
    return max(1, cores_of_this_task(spec, inherited) // ranks), ranks * spec.local_size > 1
