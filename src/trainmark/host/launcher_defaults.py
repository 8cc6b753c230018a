"""What torchrun, accelerate and mpirun set unasked, which is not the user's choice."""

import contextlib
import os
from collections.abc import Mapping

import psutil

from trainmark.machine.limits import allowed_cpus

_TORCHRUN, _ACCELERATE = "TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_BACKEND"
_OPEN_MPI = "OMPI_COMM_WORLD_RANK"
# A launcher gives its tasks one of these. Innermost first, since srun may start the others.
_TASK_VARIABLES = (_TORCHRUN, _OPEN_MPI, "PMI_RANK", "SLURM_STEP_ID")
# Open MPI 4 passes --bind-to, --map-by, --cpu-set and the like on under these names.
_BINDING_VARIABLES = (
    "OMPI_MCA_hwloc_base_binding_policy",
    "OMPI_MCA_hwloc_base_bind_to_",
    "OMPI_MCA_hwloc_base_cpu_",
    "OMPI_MCA_rmaps_",
    "OMPI_MCA_orte_rankfile",
)


def launcher_set_one_thread(environment: Mapping[str, str]) -> bool:
    """torchrun, for several ranks, and accelerate set OMP_NUM_THREADS=1 if it is unset."""
    if environment.get("OMP_NUM_THREADS") != "1":
        return False
    if _ACCELERATE in environment:
        launcher = _launcher(_ACCELERATE)
    elif _TORCHRUN in environment and environment.get("LOCAL_WORLD_SIZE") != "1":
        launcher = _launcher(_TORCHRUN)
    else:
        return False
    with contextlib.suppress(psutil.Error):
        if launcher:  # its environment as it was started, without its own changes
            flags = " ".join(launcher.cmdline()).replace("-", "_")
            asked = "__num_cpu_threads_per_process" in flags
            return not asked and "OMP_NUM_THREADS" not in launcher.environ()
    return True


def mpirun_bound_unasked(environment: Mapping[str, str]) -> bool:
    """By default Open MPI binds each of one or two tasks to a single core."""
    asked = (n for n in environment if n.startswith(_BINDING_VARIABLES) and "oversub" not in n)
    return "OMPI_MCA_orte_bound_at_launch" in environment and not any(asked)


def launcher_cpus(environment: Mapping[str, str]) -> set[int]:
    """The logical cores that the launcher had for all of its tasks on this machine."""
    variable = next((name for name in _TASK_VARIABLES if name in environment), None)
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no affinity
        if variable and (launcher := _launcher(variable)):
            return set(launcher.cpu_affinity()) | allowed_cpus()
    return set(range(os.cpu_count() or 1)) if variable else allowed_cpus()


def _launcher(variable: str) -> psutil.Process | None:
    """The nearest ancestor that was started without a variable that its tasks have."""
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if variable not in ancestor.environ():
                return ancestor
    return None
