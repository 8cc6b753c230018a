"""The Spec of `trainmark run train`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.data import DataOptions
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.notation import Span, parse_span, parse_spans
from trainmark.spec.optimizer import TRAINING, ScheduleOptions, parse_numbers
from trainmark.spec.options import POSITIVE, Bounds, Needs, option
from trainmark.spec.plan import Plan
from trainmark.spec.tf_cnn_options import (
    ParameterServerOptions,
    ReductionOptions,
    TfCnnOptimizerOptions,
)

BATCH_SIZES = Bounds(at_least=1, at_most=2**24)

# TfCnnSpec's own options. Every training Result records them, so that all have the same keys.
_TF_CNN_DEFAULTS = {
    "loss": "cross_entropy",
    "examples": None,
    "report_every": None,
    "steps_include_resumed": False,
}

_SAVING = Needs(
    "--checkpoint-dir, without --eval", lambda spec: spec.checkpoint_dir and not spec.eval
)
_EVALUATED_TRAINING = Needs(
    "training, and --data or --eval-batches",
    lambda spec: spec.trains and (spec.data or spec.eval_batches),
)
_EVALUATING = Needs("an evaluation", lambda spec: spec.eval or spec.evaluates_while_training)
_MLPERF = Needs("--mlperf-log", lambda spec: spec.mlperf_log)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    group: ClassVar[str] = "Model"

    model: str = option(
        "resnet50",
        "work",
        "A name from `trainmark models`, torchvision:NAME, timm:NAME or file.py:function.",
    )
    graph: list[Any] | None = option(
        None, "work", "A user's layer graph, as data.", parse=list, hidden=True
    )
    batch_size: int | None = option(
        None, "work", "Samples per device in a batch. Default: suits the device.", BATCH_SIZES
    )
    dataset: Literal["imagenet", "cifar10", "mnist", "text"] | None = option(
        None, "work", "The data set whose shape synthetic data has. Default: the model's."
    )
    sequence_length: int | None = option(
        None, "work", "Tokens per sample of a language model. Default: 1024.", POSITIVE
    )
    precision: Literal["fp32", "tf32", "bf16", "fp16"] | None = option(
        None, "work", "bf16 and fp16 are mixed. Default: bf16 on a GPU that has it, else fp32."
    )
    forward_only: bool = option(False, "work", "Measure inference: no loss, no update.")
    epochs: float | None = option(
        None, "work", "Train until this many passes over the data.", POSITIVE, needs=TRAINING
    )
    pixel_mean: tuple[float, ...] = option(
        (),
        "work",
        "Subtracted from pixels: one number, or one a channel. Default: 127.5.",
        parse=parse_numbers,
    )
    pixel_std: float = option(127.5, "work", "What pixels are then divided by.", POSITIVE)
    compile: bool | None = option(
        None, "setting", "Use torch.compile, XLA or hybridization. Default: by preset."
    )
    layout: Literal["auto", "channels_last", "channels_first"] = option(
        "auto", "setting", "The order of image tensors in memory. auto is by preset."
    )
    trace: str | None = option(
        None, "setting", "Write the framework's profile of a few untimed steps to this file."
    )
    explain: bool = option(
        False,
        "placement",  # it adds to the Result, and changes nothing that is measured
        "Afterwards, make short control runs and list the costliest operators.",
        needs=Needs("no --eval", lambda spec: not spec.eval),
    )
    profile: bool = option(
        False, "setting", "Report the costliest operators with the timed block.", hidden=True
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    group: ClassVar[str] = "Checkpoints"

    checkpoint_dir: str | None = option(
        None, "setting", "Resume from the newest checkpoint here, and save at the end."
    )
    checkpoint_every: Span | None = option(
        None, "setting", "Also save every so many steps or epochs.", parse=parse_span, needs=_SAVING
    )
    checkpoint_seconds: float | None = option(
        None, "setting", "Also save every so many seconds.", POSITIVE, needs=_SAVING
    )
    checkpoint_keep: int = option(
        5, "setting", "Keep this many of the newest checkpoints.", POSITIVE, needs=_SAVING
    )
    checkpoint_mode: Literal["blocking", "background"] = option(
        "blocking", "setting", "Whether training waits for the file.", needs=_SAVING
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    group: ClassVar[str] = "Evaluation"

    eval: bool = option(
        False,
        "work",
        "Score the newest checkpoint instead of training.",
        needs=Needs(
            "--checkpoint-dir, and --data or --eval-batches",
            lambda spec: spec.checkpoint_dir and (spec.data or spec.eval_batches),
        ),
    )
    eval_follow: float | None = option(
        None,
        "setting",
        "Score each new checkpoint, until none has come for this many seconds.",
        POSITIVE,
        needs=Needs("--eval", lambda spec: spec.eval),
    )
    eval_every: Span | None = option(
        None,
        "setting",
        "Score every so many steps (500) or epochs (1epoch), and at the end.",
        parse=parse_span,
        needs=_EVALUATED_TRAINING,
    )
    eval_at: tuple[Span, ...] = option(
        (),
        "setting",
        "Or score at these steps or epochs, and at the end.",
        parse=parse_spans,
        needs=_EVALUATED_TRAINING,
    )
    eval_batches: int | None = option(
        None,
        "work",
        "Score this many batches, and not exactly one pass.",
        POSITIVE,
        needs=_EVALUATING,
    )
    eval_batch_size: int | None = option(
        None,
        "setting",
        "The batch for scoring. Default: --batch-size.",
        BATCH_SIZES,
        needs=_EVALUATING,
    )
    eval_split: str | None = option(
        None,
        "work",
        "The split to score during training. Default: the held-out one.",
        needs=Needs(
            "--data, and evaluation during training",
            lambda spec: spec.data and spec.evaluates_while_training,
        ),
    )
    target_accuracy: float | None = option(
        None,
        "work",
        "Stop at this top-1 accuracy (0 to 1), and report the time to it.",
        Bounds(above=0, at_most=1),
        needs=_EVALUATED_TRAINING,
    )
    train_accuracy: bool = option(
        False,
        "work",
        "Also report accuracy on the timed batches.",
        needs=Needs("no --eval", lambda spec: not spec.eval),
    )
    mlperf_log: str | None = option(
        None,
        "placement",
        "Write MLPerf's log of the run to this file.",
        needs=Needs(
            "--data, and evaluation during training",
            lambda spec: spec.data and spec.evaluates_while_training,
        ),
    )
    mlperf_org: str = option("unnamed", "placement", "The submitter to log.", needs=_MLPERF)
    mlperf_division: Literal["open", "closed"] = option(
        "open", "placement", "The division to log.", needs=_MLPERF
    )
    mlperf_status: Literal["research", "onprem", "cloud", "preview"] = option(
        "research", "placement", "The system's status to log.", needs=_MLPERF
    )

    @property
    def evaluates_while_training(self) -> bool:
        return bool(self.eval_every or self.eval_at or self.target_accuracy)


@dataclass(frozen=True, kw_only=True)
class TrainSpec(
    EvaluationOptions,
    CheckpointOptions,
    ScheduleOptions,
    TfCnnOptimizerOptions,
    ReductionOptions,
    ParameterServerOptions,
    DistributedSpec,
    DataOptions,
    ModelOptions,
):
    """Train a model, and measure how fast."""

    benchmark: ClassVar[str] = "train"

    @property
    def runs_model(self) -> bool:
        return True

    @property
    def trains(self) -> bool:
        return bool(TRAINING.holds(self))

    def is_distributed(self, ranks: int) -> bool:
        reduces = self.shapes_reduction or self.late_gradients or self.transfer != "fp32"
        plain = self.strategy in ("allreduce", "independent") and not reduces
        return self.framework == "torch" and (ranks > 1 or not plain)

    def to_record(self) -> dict[str, Any]:
        return _TF_CNN_DEFAULTS | super().to_record()

    def check_placement(self, plan: Plan) -> None:
        written = self.trace or self.mlperf_log or (not self.eval and self.checkpoint_dir)
        if (plan.repeats > 1 or self.each_device) and written:
            raise UsageError(f"With several runs, every process would write to {written}.")

    def _check_strategy(self) -> None:
        local_server = self.framework == "tensorflow" and self.strategy == "parameter_server"
        anywhere = self.strategy in ("allreduce", "independent")
        if self.framework != "torch" and (self.servers or not (anywhere or local_server)):
            asked = "--servers" if local_server else f"--strategy {self.strategy}"
            raise UsageError(f"{asked} needs --framework torch.")
        if self.servers == 0 and (self.asynchronous or self.strategy == "replicated_server"):
            raise UsageError("--asynchronous and replicated_server need --servers 1 or more.")
        if self.strategy == "sharded" and self.fp16_variables:
            raise UsageError("--fp16-variables cannot be used with FSDP, which needs one dtype.")

    def check_together(self) -> None:
        self._check_strategy()
        excluded = {
            "epochs": ["steps", "min_time"],
            "target_accuracy": ["min_time"],
            "eval_at": ["eval_every"],
            "forward_only": ["eval"],
            "eval": ["steps", "warmup", "min_time", "max_time", "distortions", "trace"],
        }
        for name, others in excluded.items():
            for other in others:
                value = getattr(self, other)
                if getattr(self, name) and value is not None and value is not False:
                    flags = f"--{name} and --{other}".replace("_", "-")
                    raise UsageError(f"{flags} cannot be used together.")
        has_end = self.lr_period or self.steps or self.epochs or self.target_accuracy
        if self.schedule in ("polynomial", "cosine") and not has_end:
            raise UsageError(f"--schedule {self.schedule} needs --steps, --epochs or --lr-period.")


@dataclass(frozen=True, kw_only=True)
class VerifySpec(TrainSpec):
    benchmark: ClassVar[str] = "verify"

    exchange: str = option(".", "placement", "The folder of the reference's arrays.", hidden=True)
    reference: bool = option(False, "work", "Write those arrays instead of comparing.", hidden=True)
