"""The Spec of `trainmark run train`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.data import REAL_DATA, DataOptions
from trainmark.spec.distributed import MAX_DEVICES, DistributedSpec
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
_TORCH = Needs("--framework torch", lambda spec: spec.framework == "torch")
_TORCH_TRAINING = Needs("PyTorch training", lambda spec: _TORCH.holds(spec) and spec.trains)
_MLPERF = Needs("--mlperf-log", lambda spec: spec.mlperf_log)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    group: ClassVar[str] = "Model"

    model: str = option(
        "resnet50",
        "work",
        "The model: a name from `trainmark models`, hf:NAME, hf:FOLDER, torchvision:NAME, "
        "timm:NAME or file.py:function.",
    )
    graph: list[Any] | None = option(
        None, "work", "A user's layer graph, as data.", parse=list, hidden=True
    )
    batch_size: int | None = option(
        None, "work", "Batch size per device. Default: chosen for the device.", BATCH_SIZES
    )
    dataset: Literal["imagenet", "cifar10", "mnist", "text"] | None = option(
        None,
        "work",
        "Give synthetic data the shape of this dataset. Default: the model's own dataset.",
    )
    precision: Literal["fp32", "tf32", "bf16", "fp16", "fp8"] | None = option(
        None,
        "work",
        "Compute precision; bf16 and fp16 use mixed precision, and fp8 adds 8-bit matrix "
        "products to bf16. Default: bf16 on a GPU that supports it, otherwise fp32.",
    )
    forward_only: bool = option(False, "work", "Measure inference: the forward pass only.")
    epochs: float | None = option(
        None, "work", "Train for this many epochs.", POSITIVE, needs=TRAINING
    )
    pixel_mean: tuple[float, ...] = option(
        (),
        "work",
        "Mean for input normalization: one number, or one per channel. Default: 127.5.",
        parse=parse_numbers,
    )
    pixel_std: float = option(
        127.5, "work", "Standard deviation for input normalization.", POSITIVE
    )
    compile: bool | None = option(
        None,
        "setting",
        "Compile the model with torch.compile, XLA or MXNet's hybridize. Default: set by --preset.",
    )
    layout: Literal["auto", "channels_last", "channels_first"] = option(
        "auto", "setting", "Memory layout of image tensors; auto lets --preset choose."
    )
    trace: str | None = option(
        None, "setting", "Profile a few extra, untimed steps and write the trace to this file."
    )
    explain: bool = option(
        False,
        "placement",  # it adds to the Result, and changes nothing that is measured
        "Look for the bottleneck with short extra runs, and list the slowest operators.",
        needs=Needs("no --eval", lambda spec: not spec.eval),
    )
    profile: bool = option(
        False, "setting", "Report the costliest operators after the timing.", hidden=True
    )


@dataclass(frozen=True, kw_only=True)
class LanguageModelOptions:
    group: ClassVar[str] = "Language models"

    sequence_length: int | None = option(
        None,
        "work",
        "Sequence length, in tokens. Default: 1024, or less for a model with a shorter context.",
        Bounds(at_least=1, at_most=2**24),
    )
    layers: int | None = option(
        None, "work", "Keep only this many of the model's transformer blocks.", POSITIVE
    )
    tokenizer: str | None = option(
        None,
        "work",
        "Tokenizer for text --data: a Hugging Face name, a tokenizer.json or its folder, or "
        "bytes. Default: an hf: model's own.",
        needs=REAL_DATA,
    )
    lora: int | None = option(
        None,
        "work",
        "Freeze the model, and train LoRA adapters of this rank on its blocks' linear layers.",
        Bounds(at_least=1, at_most=4096),
        needs=_TORCH,
    )
    activation_checkpointing: Literal["none", "selective", "full"] = option(
        "none",
        "setting",
        "Save memory by recomputing each block's activations in the backward pass. selective "
        "keeps the attention outputs and every second matrix product.",
        needs=_TORCH_TRAINING,
    )
    tensor_parallel: int = option(
        1,
        "setting",
        "Split each layer over this many devices, which then share one --batch-size.",
        Bounds(at_least=1, at_most=MAX_DEVICES),
        needs=Needs(
            "PyTorch training with --strategy allreduce, sharded or hybrid_sharded",
            lambda spec: (
                _TORCH_TRAINING.holds(spec) and (spec.shards or spec.strategy == "allreduce")
            ),
        ),
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    group: ClassVar[str] = "Checkpoints"

    checkpoint_dir: str | None = option(
        None,
        "setting",
        "Resume from the newest checkpoint in this folder, and save one at the end.",
    )
    checkpoint_every: Span | None = option(
        None,
        "setting",
        "Also save a checkpoint at this interval, in steps (500) or epochs (1epoch).",
        parse=parse_span,
        needs=_SAVING,
    )
    checkpoint_seconds: float | None = option(
        None,
        "setting",
        "Also save a checkpoint at this interval, in seconds.",
        POSITIVE,
        needs=_SAVING,
    )
    checkpoint_keep: int = option(
        5, "setting", "Number of recent checkpoints to keep.", POSITIVE, needs=_SAVING
    )
    checkpoint_mode: Literal["blocking", "background"] = option(
        "blocking",
        "setting",
        "Write checkpoints while training waits, or in the background.",
        needs=_SAVING,
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    group: ClassVar[str] = "Evaluation"

    eval: bool = option(
        False,
        "work",
        "Evaluate the newest checkpoint instead of training.",
        needs=Needs(
            "--checkpoint-dir, and --data or --eval-batches",
            lambda spec: spec.checkpoint_dir and (spec.data or spec.eval_batches),
        ),
    )
    eval_follow: float | None = option(
        None,
        "setting",
        "Keep evaluating new checkpoints until none has appeared for this many seconds.",
        POSITIVE,
        needs=Needs("--eval", lambda spec: spec.eval),
    )
    eval_every: Span | None = option(
        None,
        "setting",
        "Evaluate at this interval, in steps (500) or epochs (1epoch), and at the end.",
        parse=parse_span,
        needs=_EVALUATED_TRAINING,
    )
    eval_at: tuple[Span, ...] = option(
        (),
        "setting",
        "Evaluate at these steps or epochs, and at the end.",
        parse=parse_spans,
        needs=_EVALUATED_TRAINING,
    )
    eval_batches: int | None = option(
        None,
        "work",
        "Evaluate on this many batches. Default: exactly one pass over the data.",
        POSITIVE,
        needs=_EVALUATING,
    )
    eval_batch_size: int | None = option(
        None,
        "setting",
        "Batch size for evaluation. Default: --batch-size.",
        BATCH_SIZES,
        needs=_EVALUATING,
    )
    eval_split: str | None = option(
        None,
        "work",
        "Dataset split for evaluation during training. Default: the held-out split.",
        needs=Needs(
            "--data, and evaluation during training",
            lambda spec: spec.data and spec.evaluates_while_training,
        ),
    )
    target_accuracy: float | None = option(
        None,
        "work",
        "Stop at this top-1 accuracy (0 to 1), and report the time to reach it.",
        Bounds(above=0, at_most=1),
        needs=_EVALUATED_TRAINING,
    )
    train_accuracy: bool = option(
        False,
        "work",
        "Also report accuracy on the timed training batches.",
        needs=Needs("no --eval", lambda spec: not spec.eval),
    )
    mlperf_log: str | None = option(
        None,
        "placement",
        "Write an MLPerf log of the run to this file.",
        needs=Needs(
            "--data, and evaluation during training",
            lambda spec: spec.data and spec.evaluates_while_training,
        ),
    )
    mlperf_org: str = option(
        "unnamed", "placement", "Submitting organization in the MLPerf log.", needs=_MLPERF
    )
    mlperf_division: Literal["open", "closed"] = option(
        "open", "placement", "Division in the MLPerf log.", needs=_MLPERF
    )
    mlperf_status: Literal["research", "onprem", "cloud", "preview"] = option(
        "research", "placement", "System status in the MLPerf log.", needs=_MLPERF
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
    LanguageModelOptions,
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

    @property
    def splits_weights(self) -> bool:
        """Whether a rank holds only a slice of the weights."""
        return self.shards or self.tensor_parallel > 1

    @property
    def _changes_reduction(self) -> bool:
        return self.shapes_reduction or self.late_gradients or self.transfer != "fp32"

    def is_distributed(self, ranks: int) -> bool:
        plain = self.strategy in ("allreduce", "independent") and not self._changes_reduction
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
        if self.splits_weights and self.fp16_variables:
            raise UsageError("--fp16-variables cannot be used with FSDP, which needs one dtype.")
        if self.tensor_parallel > 1 and (self._changes_reduction or self.optimizer == "lars"):
            raise UsageError("--tensor-parallel cannot be used with LARS or the reduction options.")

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
