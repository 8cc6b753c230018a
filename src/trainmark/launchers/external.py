"""Being one task of a job that torchrun, srun or mpirun started."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.paths import cache_dir
from trainmark.spec.distributed import FILE_RENDEZVOUS


class ExternalLauncher(NamedTuple):
    """The names of its variables."""

    size: str
    rank: str
    local_size: str
    local_rank: str
    job: tuple[str, ...] = ()


# Innermost first, since srun may start mpirun or torchrun.
LAUNCHERS = [
    ExternalLauncher("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
    ExternalLauncher(
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        ("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"),
    ),
    ExternalLauncher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    # A batch script has SLURM_NTASKS too, but only srun's tasks have the step's.
    ExternalLauncher(
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_LOCALID",
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
]


def launcher_options(environment: Mapping[str, str], rendezvous: str | None) -> dict[str, Any]:
    """The options that make each task a host of its own; none if no launcher is at work."""
    launcher = next((each for each in LAUNCHERS if set(each[:4]) <= environment.keys()), None)
    if launcher is None:
        return {}
    # Slurm writes 4(x2) for four tasks on each of two nodes.
    size, rank, local_size, local_rank = (
        int(re.split(r"\D", environment[n])[0]) for n in launcher[:4]
    )
    if size == 1:
        return {}
    if not rendezvous and {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        rendezvous = f"{environment['MASTER_ADDR']}:{environment['MASTER_PORT']}"
    job = "-".join(environment.get(name, "") for name in launcher.job).strip("-")
    if not rendezvous and local_size == size and job:
        name = re.sub(r"\W", "_", job)[-200:]
        rendezvous = f"{FILE_RENDEZVOUS}{cache_dir() / f'rendezvous-{name}'}"
    if not rendezvous:
        raise UsageError(
            f"This is task {rank} of {size}. A multi-node job needs --rendezvous HOST:PORT, or "
            "MASTER_ADDR and MASTER_PORT."
        )
    placed = {
        "hosts_count": size,
        "host_rank": rank,
        "local_size": local_size,
        "local_rank": local_rank,
    }
    return placed | {"rendezvous": rendezvous}
