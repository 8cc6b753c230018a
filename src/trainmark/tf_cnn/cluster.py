"""Who takes part, and how they share variables: `variable_update` and the cluster's flags."""

import os
from dataclasses import dataclass
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.launchers.external import launcher_options
from trainmark.tf_cnn.params import is_given, warn

# Tasks of a cluster are often scheduled minutes apart.
PEER_TIMEOUT = 600

_REDUCING_MODES = ("replicated", "distributed_all_reduce", "collective_all_reduce")
_REPLICATED_ONLY = ("hierarchical_copy", "gradient_repacking", "variable_consistency")


@dataclass(frozen=True)
class Cluster:
    workers: int
    placement: dict[str, Any]  # the Spec's options for hosts

    @classmethod
    def of(cls, params: Any) -> "Cluster":
        mode, job = params.variable_update, params.job_name
        if job and mode in ("replicated", "independent", "horovod"):
            raise UsageError(f"--variable_update={mode} cannot be used with --job_name.")
        if not job and mode == "distributed_replicated":
            raise UsageError("--variable_update=distributed_replicated needs --job_name.")
        if mode == "horovod":
            if params.num_gpus > 1:
                raise UsageError(
                    "Horovod runs one device in each process, so --num_gpus must be 1."
                )
            # The runner places such tasks, as it does for any external launcher.
            return cls(launcher_options(os.environ, None).get("hosts_count", 1), {})
        if not job:
            return cls(1, {})
        workers = _listed(params.worker_hosts)
        others = {
            "distributed_all_reduce": ("controller", _listed(params.controller_host)),
            "collective_all_reduce": ("", []),
        }.get(mode, ("ps", _listed(params.ps_hosts)))
        role, helpers = others
        if not workers or (role and not helpers):
            lacking = (
                "worker_hosts" if not workers else "ps_hosts" if role == "ps" else "controller_host"
            )
            raise UsageError(f"--variable_update={mode} with --job_name needs --{lacking}.")
        tasks = {"worker": workers, role: helpers}.get(job, [])
        if not 0 <= params.task_index < len(tasks):
            raise UsageError(f"--task_index: the job {job} has no task {params.task_index}.")
        placement = {
            "hosts_count": len(workers) + len(helpers),
            "server_hosts": len(helpers),
            "host_rank": params.task_index + (0 if job == "worker" else len(workers)),
            "rendezvous": workers[0],
            "peer_timeout": PEER_TIMEOUT,
        }
        return cls(len(workers), placement)


def _listed(hosts: str | None) -> list[str]:
    return [host.strip() for host in (hosts or "").split(",") if host.strip()]


def strategy_options(params: Any, cluster: Cluster, framework: str, trains: bool) -> dict[str, Any]:
    """The original averages over a worker's devices or sums, by mode, and always sums workers."""
    mode, devices, workers = params.variable_update, params.num_gpus, cluster.workers
    options: dict[str, Any] = {}
    if mode in ("parameter_server", "distributed_replicated") and params.job_name:
        strategy = "parameter_server" if mode == "parameter_server" else "replicated_server"
        apart = not params.cross_replica_sync
        options = {"strategy": strategy, "asynchronous": apart, "staged": params.staged_vars}
        options["gradient_scale"] = 1 / devices if apart else workers
    elif mode == "parameter_server" and (devices > 1 or params.staged_vars):
        on_gpus = params.local_parameter_device.lower() == "gpu"
        options = {"strategy": mode, "parameter_device": "devices" if on_gpus else "cpu"}
        options["staged"] = params.staged_vars
    elif mode == "independent":
        options = {"strategy": mode}
    elif mode != "parameter_server":
        options = {"gradient_scale": devices * workers} | reduction_options(
            params, cluster, framework
        )
        options["late_gradients"] = (
            mode == "replicated" and params.variable_consistency == "relaxed"
        )
    return {key: value for key, value in options.items() if value and trains}


def torch_only_flags(params: Any, cluster: Cluster, framework: str, trains: bool) -> str | None:
    """What, if anything, PyTorch can run and this framework cannot."""
    if framework == "torch":
        return None
    options = strategy_options(params, cluster, framework, trains)
    shared = {"gradient_scale", "strategy", "parameter_device"}
    local_server = options.get("strategy") == "parameter_server"
    mode = f"--variable_update={params.variable_update}"
    is_cluster = cluster.placement or cluster.workers > 1
    if is_cluster or options.keys() - shared or (local_server and framework != "tensorflow"):
        return f"This use of {mode}"
    if local_server and (params.xla or params.xla_compile):  # XLA cannot use remote variables
        return f"--xla with {mode} on several devices"
    return None


def reduction_options(params: Any, cluster: Cluster, framework: str) -> dict[str, Any]:
    mode, spec = params.variable_update, params.all_reduce_spec
    if params.num_gpus * cluster.workers == 1 or mode not in _REDUCING_MODES:
        return {}
    # The other frameworks' own engines use NCCL on GPUs.
    options = {"all_reduce_spec": None if spec == "nccl" and framework != "torch" else spec}
    if spec and params.agg_small_grads_max_bytes and not params.gradient_repacking:
        options |= {"merge_small": params.agg_small_grads_max_bytes}
        options |= {"merge_group": params.agg_small_grads_max_group}
    if mode == "replicated":
        compact = params.use_fp16 and params.compact_gradient_transfer and framework == "torch"
        options |= {"hierarchical_copy": params.hierarchical_copy and not spec}
        options |= {"repack": params.gradient_repacking, "transfer": compact and "fp16"}
    return {key: value for key, value in options.items() if value}


def check_strategy(params: Any) -> None:
    mode = params.variable_update
    if params.staged_vars and mode != "parameter_server":
        raise UsageError("--staged_vars needs --variable_update=parameter_server.")
    if not params.cross_replica_sync and mode.startswith(("distributed", "collective")):
        raise UsageError(f"--variable_update={mode} needs --cross_replica_sync.")
    if params.hierarchical_copy and params.num_gpus <= 1:
        raise UsageError("--hierarchical_copy needs --num_gpus above 1.")
    if mode.endswith("all_reduce") and not params.all_reduce_spec:
        raise UsageError(f"--variable_update={mode} needs --all_reduce_spec.")
    unused = [] if mode == "replicated" else list(_REPLICATED_ONLY)
    if mode not in _REDUCING_MODES:
        unused.append("all_reduce_spec")
    for name in unused:
        if is_given(params, name):
            warn(f"--{name} has no effect with --variable_update={mode}.")
