"""The original's optimizers and learning rates, as a Spec's options."""

import itertools
from collections.abc import Sequence
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.tf_cnn.models.model import CNNModel
from trainmark.tf_cnn.models.model_config import BuiltInModel
from trainmark.tf_cnn.params import refuse_both

# A model's own `get_learning_rate` is asked for every step, and travels as a table.
MAX_RATE_CHANGES = 100_000


def optimizer_options(params: Any, model: CNNModel) -> dict[str, Any]:
    tensorflow = {"epsilon_placement": "tensorflow"}
    by_name: dict[str, dict[str, Any]] = {
        "sgd": {},
        "momentum": {"momentum": params.momentum, "nesterov": params.momentum > 0},
        "rmsprop": {
            "rmsprop_decay": params.rmsprop_decay,
            "momentum": params.rmsprop_momentum,
            "epsilon": params.rmsprop_epsilon,
            "rmsprop_initial": 1,
            **tensorflow,
        },
        "adam": {
            "beta1": params.adam_beta1,
            "beta2": params.adam_beta2,
            "epsilon": params.adam_epsilon,
            **tensorflow,
        },
    }
    options = by_name[params.optimizer] | {"optimizer": params.optimizer}
    options["weight_decay"] = params.weight_decay or 0
    if params.gradient_clip is not None:
        options |= {"clip_value": params.gradient_clip, "clip_decay": True}
    if params.use_fp16:
        scale = params.fp16_loss_scale or model.fp16_loss_scale
        dynamic = {
            "initial_loss_scale": scale,
            "loss_scale_period": params.fp16_inc_loss_scale_every_n + 1,
        }
        options |= dynamic if params.fp16_enable_auto_loss_scale else {"loss_scale": scale}
        options["fp16_variables"] = params.fp16_vars
    return options


def rate_options(params: Any, model: CNNModel, per_epoch: float, last_step: int) -> dict[str, Any]:
    """`per_epoch` counts the steps of the whole job."""
    decay = ("learning_rate_decay_factor", "num_epochs_per_decay")
    refuse_both(
        params,
        "piecewise_learning_rate_schedule",
        "init_learning_rate",
        "minimum_learning_rate",
        *decay,
    )
    decays = [bool(getattr(params, name)) for name in decay]
    if (any(decays) or params.minimum_learning_rate) and not (
        all(decays) and params.init_learning_rate is not None
    ):
        raise UsageError(f"A decay needs --init_learning_rate, --{decay[0]} and --{decay[1]}.")
    warmup = _warmup(int(params.num_learning_rate_warmup_epochs * per_epoch))
    if params.piecewise_learning_rate_schedule:
        first, changes = _parse_piecewise(params.piecewise_learning_rate_schedule)
        return _piecewise(first, [(int(e * per_epoch), rate) for e, rate in changes]) | warmup
    if params.init_learning_rate is not None:
        exponential = {
            "schedule": "exponential",
            "lr_period": max(1, int(params.num_epochs_per_decay * per_epoch)),
            "lr_factor": params.learning_rate_decay_factor,
            "lr_final": params.minimum_learning_rate,
        }
        return (
            {"learning_rate": params.init_learning_rate}
            | warmup
            | (exponential if all(decays) else {})
        )
    batch = model.batch_size * params.num_gpus
    if not isinstance(model, BuiltInModel):
        return _sample_schedule(
            model, batch, last_step if model.overrides("get_learning_rate") else 1
        )
    recipe, base = model.recipe, model.recipe.rate
    if recipe.warmup_epochs:
        summed = params.num_gpus if params.variable_update == "replicated" else 1
        base = (params.resnet_base_lr or base) / summed
    base *= batch / 256 if recipe.scales_with_batch else 1
    drops = [(int(epoch * per_epoch) + 1, base * factor) for epoch, factor in recipe.drops]
    return _piecewise(base, drops) | _warmup(int(recipe.warmup_epochs * per_epoch))


def _warmup(steps: int) -> dict[str, Any]:
    return {"lr_warmup": steps, "lr_warmup_from_zero": True} if steps else {}


def _piecewise(first: float, changes: Sequence[tuple[int, float]]) -> dict[str, Any]:
    rates = {0: first} | dict(changes)  # on a tiny data set, several may fall on one step
    options = {"learning_rate": rates.pop(0)}
    piecewise = {
        "schedule": "piecewise",
        "lr_boundaries": list(rates),
        "lr_values": list(rates.values()),
    }
    return options | piecewise if rates else options


def _parse_piecewise(text: str) -> tuple[float, list[tuple[int, float]]]:
    first, *rest = text.split(";")
    try:
        return float(first), list(zip(map(int, rest[::2]), map(float, rest[1::2]), strict=True))
    except ValueError:
        raise UsageError(
            f"--piecewise_learning_rate_schedule is rate;whole epoch;rate;..., not {text!r}."
        ) from None


def _sample_schedule(model: CNNModel, batch: int, steps: int) -> dict[str, Any]:
    runs = itertools.groupby(range(steps), lambda step: float(model.get_learning_rate(step, batch)))
    changes = [(next(run), rate) for rate, run in itertools.islice(runs, MAX_RATE_CHANGES + 1)]
    if len(changes) > MAX_RATE_CHANGES:
        raise UsageError(f"get_learning_rate may change at most {MAX_RATE_CHANGES:,} times.")
    return _piecewise(changes[0][1], changes[1:])
