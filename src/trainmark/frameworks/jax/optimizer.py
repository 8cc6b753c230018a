"""The weight update in JAX: Optax's transformations, where they compute our formula.

Their state is wrapped around our own variables, so checkpoints are the same with or without them.
"""

import re
from collections.abc import Callable

import optax

from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Array, Step

VERSION: str = optax.__version__
_OLDEST = [0, 2, 4]


def _descend(step: Step, direction: Array) -> Array:
    return optax.apply_updates(step.weight, -step.lr * direction)


def _trace(step: Step, updates: Array, velocity: Array) -> tuple[Array, Array]:
    trace = optax.trace(step.options.momentum, step.options.nesterov)
    direction, state = trace.update(updates, optax.TraceState(velocity))
    return direction, state.trace


def sgd(step: Step) -> tuple[Array, ...]:
    return (_descend(step, step.decayed_gradient),)


def momentum(step: Step, velocity: Array) -> tuple[Array, ...]:
    direction, velocity = _trace(step, step.decayed_gradient, velocity)
    return _descend(step, direction), velocity


def rmsprop(step: Step, velocity: Array, square: Array) -> tuple[Array, ...]:
    options = step.options
    as_tensorflow = options.epsilon_placement == "tensorflow"
    scale = optax.scale_by_rms(options.rmsprop_decay, options.epsilon, eps_in_sqrt=as_tensorflow)
    scaled, state = scale.update(step.decayed_gradient, optax.ScaleByRmsState(square))
    if as_tensorflow:  # whose velocity includes the rate
        scaled, step = step.lr * scaled, step._replace(lr=1)
    direction, velocity = _trace(step, scaled, velocity)
    return _descend(step, direction), velocity, state.nu


def adam(step: Step, mean: Array, square: Array, decoupled: float = 0.0) -> tuple[Array, ...]:
    scale = optax.scale_by_adam(step.options.beta1, step.options.beta2, step.options.epsilon)
    before = optax.ScaleByAdamState((step.count - 1).astype("int32"), mean, square)
    direction, state = scale.update(step.decayed_gradient, before)
    if decoupled:
        direction += decoupled * step.weight
    return _descend(step, direction), state.mu, state.nu


def adamw(step: Step, mean: Array, square: Array) -> tuple[Array, ...]:
    return adam(step._replace(decay=0.0), mean, square, step.decay)


def optax_formula(config: TrainConfig) -> Callable[..., tuple[Array, ...]] | None:
    """Optax has no Adam with TensorFlow's epsilon, and its LARS takes another norm."""
    if [int(part) for part in re.findall(r"\d+", VERSION)[:3]] < _OLDEST:
        return None
    formulas: dict[str, Callable[..., tuple[Array, ...]]]
    formulas = {"sgd": sgd, "momentum": momentum, "rmsprop": rmsprop}
    if config.spec.epsilon_placement == "torch":
        formulas |= {"adam": adam, "adamw": adamw}
    return formulas.get(config.optimizer)
