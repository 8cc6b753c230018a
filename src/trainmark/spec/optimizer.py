"""The options of the weight update: optimizer, learning rate and loss scale."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.notation import Span, parse_span, parse_spans
from trainmark.spec.options import FRACTION, NOT_NEGATIVE, POSITIVE, Bounds, Needs, as_items, option

TRAINING = Needs(
    "training, so neither --forward-only nor --eval",
    lambda spec: not (spec.forward_only or spec.eval),
)
FP16_TRAINING = Needs(
    "training with --precision fp16", lambda spec: spec.precision == "fp16" and TRAINING.holds(spec)
)
_DYNAMIC_SCALE = Needs(
    "--precision fp16 with a dynamic loss scale",
    lambda spec: FP16_TRAINING.holds(spec) and spec.loss_scale is None,
)


def one_of(option_name: str, *values: str) -> Needs:
    description = f"--{option_name} {' or '.join(values)}"
    # The default optimizer follows the model, so the worker checks again once it has that.
    may_be_default = option_name == "optimizer" and {"momentum", "adamw"} & {*values}
    allowed = (*values, None) if may_be_default else values
    return Needs(
        f"{description}, in training",
        lambda spec: getattr(spec, option_name) in allowed and TRAINING.holds(spec),
    )


def parse_numbers(value: Any) -> tuple[float, ...]:
    rates = tuple(float(part) for item in as_items(value) for part in str(item).split(","))
    if not all(0 <= rate < float("inf") for rate in rates):
        raise ValueError("the numbers must be finite and not negative.")
    return rates


_ADAM = one_of("optimizer", "adam", "adamw")
RMSPROP = one_of("optimizer", "rmsprop")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    group: ClassVar[str] = "Optimizer"

    optimizer: Literal["sgd", "momentum", "rmsprop", "adam", "adamw", "lars"] | None = option(
        None,
        "work",
        "The optimizer; momentum is SGD with momentum. Default: adamw for a language model, "
        "otherwise momentum.",
        # Runs without training record momentum.
        needs=Needs(
            TRAINING.description, lambda spec: TRAINING.holds(spec) or spec.optimizer == "momentum"
        ),
    )
    momentum: float = option(
        0.9,
        "work",
        "Momentum coefficient.",
        FRACTION,
        needs=one_of("optimizer", "momentum", "rmsprop", "lars"),
    )
    nesterov: bool = option(
        False, "work", "Use Nesterov momentum.", needs=one_of("optimizer", "momentum")
    )
    beta1: float = option(
        0.9, "work", "Adam's decay rate for the first moment.", FRACTION, needs=_ADAM
    )
    beta2: float = option(
        0.999, "work", "Adam's decay rate for the second moment.", FRACTION, needs=_ADAM
    )
    epsilon: float = option(
        1e-8,
        "work",
        "The optimizer's epsilon, added to its denominator for numerical stability.",
        NOT_NEGATIVE,
        needs=one_of("optimizer", "rmsprop", "adam", "adamw", "lars"),
    )
    rmsprop_decay: float = option(
        0.9, "work", "RMSProp's decay rate for the mean squared gradient.", FRACTION, needs=RMSPROP
    )
    lars_trust: float = option(
        0.001, "work", "LARS's trust coefficient.", POSITIVE, needs=one_of("optimizer", "lars")
    )
    weight_decay: float = option(
        0.0,
        "work",
        "Weight decay coefficient. Normalization layers are exempt.",
        NOT_NEGATIVE,
        needs=TRAINING,
    )
    clip_norm: float | None = option(
        None, "work", "Clip gradients to this global norm.", POSITIVE, needs=TRAINING
    )
    clip_value: float | None = option(
        None, "work", "Clip each gradient element to this absolute value.", POSITIVE, needs=TRAINING
    )
    accumulate: int = option(
        1,
        "work",
        "Gradient accumulation: the number of batches per optimizer step.",
        Bounds(at_least=1, at_most=4096),
        needs=TRAINING,
    )
    loss_scale: float | None = option(
        None,
        "work",
        "Use this fixed fp16 loss scale. Default: dynamic loss scaling.",
        POSITIVE,
        needs=FP16_TRAINING,
    )
    initial_loss_scale: float = option(
        1024.0, "work", "Initial value of the dynamic loss scale.", POSITIVE, needs=_DYNAMIC_SCALE
    )
    loss_scale_period: int = option(
        1000,
        "work",
        "Double the dynamic loss scale after this many steps without overflow.",
        Bounds(at_least=1, at_most=10**7),
        needs=_DYNAMIC_SCALE,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    group: ClassVar[str] = "Learning rate"

    learning_rate: float | None = option(
        None,
        "work",
        "Base learning rate. Default: a stable one for the model, optimizer and batch size.",
        NOT_NEGATIVE,
        needs=TRAINING,
    )
    schedule: Literal["constant", "piecewise", "exponential", "polynomial", "cosine"] = option(
        "constant", "work", "Learning rate schedule.", needs=TRAINING
    )
    lr_warmup: Span | None = option(
        None,
        "work",
        "Warm the learning rate up linearly over this many steps (500) or epochs (5epochs).",
        parse=parse_span,
        needs=TRAINING,
    )
    lr_warmup_from_zero: bool = option(
        False,
        "work",
        "Start the learning rate warm-up at 0.",
        needs=Needs("--lr-warmup", lambda spec: spec.lr_warmup),
    )
    lr_boundaries: tuple[Span, ...] = option(
        (),
        "work",
        "Steps or epochs at which a piecewise learning rate changes, such as 30epochs,60epochs.",
        parse=parse_spans,
        needs=one_of("schedule", "piecewise"),
    )
    lr_values: tuple[float, ...] = option(
        (),
        "work",
        "Learning rate after each boundary. Default: the previous rate times --lr-factor.",
        parse=parse_numbers,
        needs=one_of("schedule", "piecewise"),
    )
    lr_factor: float = option(
        0.1,
        "work",
        "Multiply the learning rate by this factor at each decay step.",
        Bounds(above=0, at_most=1),
        needs=Needs(
            "--schedule exponential, or piecewise without --lr-values",
            lambda spec: spec.schedule in ("piecewise", "exponential") and not spec.lr_values,
        ),
    )
    lr_period: Span | None = option(
        None,
        "work",
        "Steps or epochs between exponential decay steps; or the end of a polynomial or cosine "
        "decay (default: the end of the run).",
        parse=parse_span,
        needs=one_of("schedule", "exponential", "polynomial", "cosine"),
    )
    lr_final: float = option(
        0.0,
        "work",
        "Minimum learning rate of a decaying schedule.",
        NOT_NEGATIVE,
        needs=one_of("schedule", "exponential", "polynomial", "cosine"),
    )
    lr_power: float = option(
        2.0,
        "work",
        "Exponent of the polynomial schedule.",
        POSITIVE,
        needs=one_of("schedule", "polynomial"),
    )

    def check_together(self) -> None:
        if self.schedule == "piecewise" and not self.lr_boundaries:
            raise UsageError("--schedule piecewise needs --lr-boundaries.")
        if self.lr_values and len(self.lr_values) != len(self.lr_boundaries):
            raise UsageError("--lr-values needs one rate for each of --lr-boundaries.")
        if self.schedule == "exponential" and self.lr_period is None:
            raise UsageError("--schedule exponential needs --lr-period.")
