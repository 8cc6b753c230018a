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
        "Whose form of RMSProp or Adam to compute.",
        needs=one_of("optimizer", "rmsprop", "adam", "adamw"),
    )
    rmsprop_initial: float = option(
        0.0,
        "work",
        "RMSProp's first mean square; TensorFlow 1 used 1.",
        NOT_NEGATIVE,
        needs=RMSPROP,
    )
    gradient_scale: float = option(
        1.0,
        "work",
        "Multiply the gradient and λ by this, as summing over devices would.",
        POSITIVE,
        needs=TRAINING,
    )
    clip_decay: bool = option(
        False,
        "work",
        "Add λw before clipping, as an L2 term in the loss would.",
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
        "Algorithms by tensor size in elements, as in pscpu:2k:xring: nccl, collective, xring, "
        "pscpu or psgpu, each with an optional #SHARDS.",
        parse=_parse_reduction,
        needs=_REDUCING,
    )
    hierarchical_copy: bool = option(
        False,
        "setting",
        "Sum each half of the ranks on a leader, add the two, and copy back.",
        needs=_REDUCING,
    )
    repack: int | None = option(
        None,
        "setting",
        "Join all gradients, and cut them into this many equal buckets.",
        Bounds(at_least=1, at_most=65_536),
        needs=_REDUCING,
    )
    merge_small: int | None = option(
        None,
        "setting",
        "Join neighbouring gradients of at most this many bytes.",
        POSITIVE,
        needs=_REDUCING,
    )
    merge_group: int = option(
        10,
        "setting",
        "The most gradients that are joined into one.",
        POSITIVE,
        needs=Needs("--merge-small", lambda spec: spec.merge_small),
    )
    transfer: Literal["fp32", "fp16", "bf16"] = option(
        "fp32", "work", "The precision in which gradients travel.", needs=_REDUCING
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
        "Server processes in the job. Default: one a host, or 0 where a local copy serves.",
        Bounds(at_least=0, at_most=MAX_DEVICES),
        needs=Needs(
            "--strategy parameter_server or replicated_server", lambda spec: spec.has_servers
        ),
    )
    parameter_device: Literal["cpu", "devices"] = option(
        "cpu",
        "setting",
        "Without servers, keep the variables on the CPU or spread over the devices.",
        needs=Needs(_NO_SERVERS, lambda spec: spec.strategy == "parameter_server"),
    )
    asynchronous: bool = option(
        False, "work", "Servers apply each worker's gradient as it comes.", needs=_PARAMETER_SERVER
    )
    staged: bool = option(
        False, "work", "Compute on weights fetched one step earlier.", needs=_PARAMETER_SERVER
    )
    late_gradients: bool = option(
        False, "work", "Apply each averaged gradient one step late.", needs=_REDUCING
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
