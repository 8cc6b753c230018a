"""What torchrun, accelerate and mpirun set unasked, which is not the user's choice."""

import contextlib
import os
import re
from collections.abc import Mapping

import psutil

from trainmark.machine.limits import allowed_cpus

_TORCHRUN, _ACCELERATE = "TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_BACKEND"
_OPEN_MPI = "OMPI_COMM_WORLD_RANK"
# A launcher gives its tasks one of these. Innermost first, since srun may start the others.
_TASK_VARIABLES = (_TORCHRUN, _OPEN_MPI, "PMI_RANK", "SLURM_STEP_ID")
# In a variable's name or on mpirun's command line, these say that the user placed the tasks.
_PLACING_VARIABLE = re.compile(r"(OMPI|PRTE)_MCA_(hwloc|rmaps|orte_rankfile)(?!.*oversubscribe)")
_PLACING_FLAG = re.compile(r"--?(bind-?to|map-?by|cpu-(set|list)|cpus-per|rankfile)|hwloc_|rmaps_")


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
    if any(map(_PLACING_VARIABLE.match, environment)):
        return False
    with contextlib.suppress(psutil.Error):
        # Version 5 passes no options on, and its daemons on other machines do not show them.
        if "PRTE_LAUNCHED" in environment and (launcher := _launcher(_OPEN_MPI)):
            flags = launcher.cmdline()
            return launcher.name() == "prterun" and not any(map(_PLACING_FLAG.match, flags))
    return "OMPI_MCA_orte_bound_at_launch" in environment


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
