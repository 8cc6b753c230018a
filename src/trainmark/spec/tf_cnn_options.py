"""The options of `trainmark run` that exist to reproduce tf_cnn_benchmarks."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.distributed import MAX_DEVICES, StrategyOptions
from trainmark.spec.notation import parse_ranges
from trainmark.spec.optimizer import FP16_TRAINING, RMSPROP, TRAINING, OptimizerOptions, one_of
from trainmark.spec.options import NOT_NEGATIVE, POSITIVE, Bounds, Needs, option
from trainmark.spec.plan import Plan

_REDUCING = Needs(
    "PyTorch training with --strategy allreduce",
    lambda spec: (
        spec.benchmark == "allreduce"
        or (spec.framework == "torch" and spec.trains and spec.strategy == "allreduce")
    ),
)
_PARAMETER_SERVER = Needs(
    "PyTorch with --strategy parameter_server",
    lambda spec: spec.framework == "torch" and spec.strategy == "parameter_server",
)
_NO_SERVERS = "--strategy parameter_server without servers"


def _parse_reduction(value: object) -> str:
    parse_ranges(str(value))
    return str(value).strip().lower()


@dataclass(frozen=True, kw_only=True)
class TfCnnOptimizerOptions(OptimizerOptions):
    group: ClassVar[str] = OptimizerOptions.group

    epsilon_placement: Literal["torch", "tensorflow"] = option(
        "torch",
        "work",
        "Use PyTorch's or TensorFlow's formula for RMSProp and Adam, which apply epsilon "
        "differently.",
        needs=one_of("optimizer", "rmsprop", "adam", "adamw"),
    )
    rmsprop_initial: float = option(
        0.0,
        "work",
        "Initial value of RMSProp's mean squared gradient; TensorFlow 1 used 1.",
        NOT_NEGATIVE,
        needs=RMSPROP,
    )
    gradient_scale: float = option(
        1.0,
        "work",
        "Multiply gradients and weight decay by this factor, to imitate summing over devices.",
        POSITIVE,
        needs=TRAINING,
    )
    clip_decay: bool = option(
        False,
        "work",
        "Add weight decay to the gradient before clipping, like an L2 term in the loss.",
        needs=Needs(
            "clipping, and an optimizer other than adamw or lars",
            lambda spec: (
                (spec.clip_norm or spec.clip_value) and spec.optimizer not in ("adamw", "lars")
            ),
        ),
    )
    fp16_variables: bool = option(
        False, "work", "Keep weights in fp16, with no fp32 master copy.", needs=FP16_TRAINING
    )


@dataclass(frozen=True, kw_only=True)
class ReductionOptions:
    group: ClassVar[str] = "Reduction"

    all_reduce_spec: str | None = option(
        None,
        "setting",
        "All-reduce algorithm for each range of tensor sizes (in elements), as in "
        "pscpu:2k:xring. Each is nccl, collective, xring, pscpu or psgpu, with an optional "
        "#SHARDS.",
        parse=_parse_reduction,
        needs=_REDUCING,
    )
    hierarchical_copy: bool = option(
        False,
        "setting",
        "Reduce gradients in two levels: within each half of the ranks, then between the halves.",
        needs=_REDUCING,
    )
    repack: int | None = option(
        None,
        "setting",
        "Concatenate all gradients and split them into this many equal buckets.",
        Bounds(at_least=1, at_most=65_536),
        needs=_REDUCING,
    )
    merge_small: int | None = option(
        None,
        "setting",
        "Merge adjacent gradients of at most this many bytes before reducing them.",
        POSITIVE,
        needs=_REDUCING,
    )
    merge_group: int = option(
        10,
        "setting",
        "Maximum number of small gradients to merge into one.",
        POSITIVE,
        needs=Needs("--merge-small", lambda spec: spec.merge_small),
    )
    transfer: Literal["fp32", "fp16", "bf16"] = option(
        "fp32", "work", "Data type of the gradient all-reduce.", needs=_REDUCING
    )

    def check_together(self) -> None:
        if self.all_reduce_spec and self.hierarchical_copy:
            raise UsageError("--all-reduce-spec and --hierarchical-copy cannot be used together.")
        if self.repack and self.merge_small:
            raise UsageError(
                "--repack already fuses all gradients, so --merge-small would do nothing."
            )

    @property
    def shapes_reduction(self) -> bool:
        return bool(
            self.all_reduce_spec or self.hierarchical_copy or self.repack or self.merge_small
        )


@dataclass(frozen=True, kw_only=True)
class ParameterServerOptions(StrategyOptions):
    group: ClassVar[str] = StrategyOptions.group

    servers: int | None = option(
        None,
        "placement",
        "Number of parameter server processes. Default: one per host, or 0 where a local copy "
        "of the weights is enough.",
        Bounds(at_least=0, at_most=MAX_DEVICES),
        needs=Needs(
            "--strategy parameter_server or replicated_server", lambda spec: spec.has_servers
        ),
    )
    parameter_device: Literal["cpu", "devices"] = option(
        "cpu",
        "setting",
        "Where the weights live when there are no server processes: on the CPU, or spread over "
        "the devices.",
        needs=Needs(_NO_SERVERS, lambda spec: spec.strategy == "parameter_server"),
    )
    asynchronous: bool = option(
        False,
        "work",
        "Let the parameter servers apply each worker's gradient as it arrives.",
        needs=_PARAMETER_SERVER,
    )
    staged: bool = option(
        False,
        "work",
        "Use weights that are one step stale, to overlap communication with compute.",
        needs=_PARAMETER_SERVER,
    )
    late_gradients: bool = option(
        False,
        "work",
        "Apply gradients one step late, to overlap the all-reduce with the next step.",
        needs=_REDUCING,
    )

    def server_count(self, hosts: int) -> int:
        if self.servers is not None or not self.has_servers:
            return self.servers or 0
        is_remote = hosts > 1 or self.asynchronous or self.strategy == "replicated_server"
        return hosts if is_remote else 0

    def check_placement(self, plan: Plan) -> None:
        has_server_processes = plan.server_hosts or self.server_count(plan.hosts_count)
        if self.parameter_device != "cpu" and has_server_processes:
            raise UsageError(f"--parameter-device needs {_NO_SERVERS}.")
