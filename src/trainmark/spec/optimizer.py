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
    return Needs(
        f"{description}, in training",
        lambda spec: getattr(spec, option_name) in values and TRAINING.holds(spec),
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

    optimizer: Literal["sgd", "momentum", "rmsprop", "adam", "adamw", "lars"] = option(
        "momentum", "work", "The update rule.", needs=TRAINING
    )
    momentum: float = option(
        0.9, "work", "μ.", FRACTION, needs=one_of("optimizer", "momentum", "rmsprop", "lars")
    )
    nesterov: bool = option(
        False, "work", "Use Nesterov momentum.", needs=one_of("optimizer", "momentum")
    )
    beta1: float = option(0.9, "work", "Adam's β1.", FRACTION, needs=_ADAM)
    beta2: float = option(0.999, "work", "Adam's β2.", FRACTION, needs=_ADAM)
    epsilon: float = option(
        1e-8,
        "work",
        "ε.",
        NOT_NEGATIVE,
        needs=one_of("optimizer", "rmsprop", "adam", "adamw", "lars"),
    )
    rmsprop_decay: float = option(0.9, "work", "RMSProp's decay.", FRACTION, needs=RMSPROP)
    lars_trust: float = option(
        0.001, "work", "LARS's trust coefficient.", POSITIVE, needs=one_of("optimizer", "lars")
    )
    weight_decay: float = option(
        0.0, "work", "λ; never on normalisation parameters.", NOT_NEGATIVE, needs=TRAINING
    )
    clip_norm: float | None = option(
        None, "work", "Scale gradients down to this global norm.", POSITIVE, needs=TRAINING
    )
    clip_value: float | None = option(
        None, "work", "Clip each gradient element to ± this.", POSITIVE, needs=TRAINING
    )
    accumulate: int = option(
        1,
        "work",
        "Batches whose gradients are averaged in each step.",
        Bounds(at_least=1, at_most=4096),
        needs=TRAINING,
    )
    loss_scale: float | None = option(
        None, "work", "A static loss scale. Default: dynamic.", POSITIVE, needs=FP16_TRAINING
    )
    initial_loss_scale: float = option(
        1024.0, "work", "Where a dynamic loss scale starts.", POSITIVE, needs=_DYNAMIC_SCALE
    )
    loss_scale_period: int = option(
        1000,
        "work",
        "Clean steps after which a dynamic loss scale doubles.",
        Bounds(at_least=1, at_most=10**7),
        needs=_DYNAMIC_SCALE,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    group: ClassVar[str] = "Learning rate"

    learning_rate: float | None = option(
        None,
        "work",
        "The base rate. Default: a stable one for the model, optimizer and batch.",
        NOT_NEGATIVE,
        needs=TRAINING,
    )
    schedule: Literal["constant", "piecewise", "exponential", "polynomial", "cosine"] = option(
        "constant", "work", "How the rate changes.", needs=TRAINING
    )
    lr_warmup: Span | None = option(
        None,
        "work",
        "Raise the rate linearly over this many steps (500) or epochs (5epochs).",
        parse=parse_span,
        needs=TRAINING,
    )
    lr_warmup_from_zero: bool = option(
        False,
        "work",
        "Give the first step a rate of 0.",
        needs=Needs("--lr-warmup", lambda spec: spec.lr_warmup),
    )
    lr_boundaries: tuple[Span, ...] = option(
        (),
        "work",
        "Where a piecewise rate changes, as in 30epochs,60epochs.",
        parse=parse_spans,
        needs=one_of("schedule", "piecewise"),
    )
    lr_values: tuple[float, ...] = option(
        (),
        "work",
        "The rate from each boundary on. Default: the last one times --lr-factor.",
        parse=parse_numbers,
        needs=one_of("schedule", "piecewise"),
    )
    lr_factor: float = option(
        0.1,
        "work",
        "What each drop multiplies the rate by.",
        Bounds(above=0, at_most=1),
        needs=Needs(
            "--schedule exponential, or piecewise without --lr-values",
            lambda spec: spec.schedule in ("piecewise", "exponential") and not spec.lr_values,
        ),
    )
    lr_period: Span | None = option(
        None,
        "work",
        "Steps or epochs between exponential drops, or until a polynomial or cosine decay "
        "ends (default: the run's end).",
        parse=parse_span,
        needs=one_of("schedule", "exponential", "polynomial", "cosine"),
    )
    lr_final: float = option(
        0.0,
        "work",
        "The lowest rate of a decay.",
        NOT_NEGATIVE,
        needs=one_of("schedule", "exponential", "polynomial", "cosine"),
    )
    lr_power: float = option(
        2.0, "work", "The polynomial's power.", POSITIVE, needs=one_of("schedule", "polynomial")
    )

    def check_together(self) -> None:
        if self.schedule == "piecewise" and not self.lr_boundaries:
            raise UsageError("--schedule piecewise needs --lr-boundaries.")
        if self.lr_values and len(self.lr_values) != len(self.lr_boundaries):
            raise UsageError("--lr-values needs one rate for each of --lr-boundaries.")
        if self.schedule == "exponential" and self.lr_period is None:
            raise UsageError("--schedule exponential needs --lr-period.")
