"""The optimizers' formulas, on any framework's arrays. `docs/training.md` states them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainmark.spec.tf_cnn_options import TfCnnOptimizerOptions

Array = Any


class Arrays(NamedTuple):
    """What the formulas need from a framework besides its arithmetic operators."""

    sqrt: Callable[[Array], Array]
    sum: Callable[[Array], Array]
    clip: Callable[[Array, float, float], Array]
    where: Callable[[Array, Array, Array], Array]
    isfinite: Callable[[Array], Array]
    cast: Callable[[Array, Any], Array]
    float32: Any


class Step(NamedTuple):
    """One parameter's update."""

    xp: Arrays
    options: TfCnnOptimizerOptions
    weight: Array
    gradient: Array
    decay: float
    rate: Array
    count: Array  # of updates, this one included

    @property
    def decayed_gradient(self) -> Array:
        return self.gradient + self.decay * self.weight if self.decay else self.gradient


def sgd(step: Step) -> tuple[Array, ...]:
    return (step.weight - step.rate * step.decayed_gradient,)


def momentum(step: Step, velocity: Array) -> tuple[Array, ...]:
    mu, gradient = step.options.momentum, step.decayed_gradient
    velocity = mu * velocity + gradient
    direction = gradient + mu * velocity if step.options.nesterov else velocity
    return step.weight - step.rate * direction, velocity


def rmsprop(step: Step, velocity: Array, square: Array) -> tuple[Array, ...]:
    options, gradient, sqrt = step.options, step.decayed_gradient, step.xp.sqrt
    square = options.rmsprop_decay * square + (1 - options.rmsprop_decay) * gradient * gradient
    velocity = options.momentum * velocity
    if options.epsilon_placement == "tensorflow":
        velocity = velocity + step.rate * gradient / sqrt(square + options.epsilon)
        return step.weight - velocity, velocity, square
    velocity = velocity + gradient / (sqrt(square) + options.epsilon)
    return step.weight - step.rate * velocity, velocity, square


def adam(step: Step, mean: Array, square: Array) -> tuple[Array, ...]:
    options, gradient, sqrt = step.options, step.decayed_gradient, step.xp.sqrt
    mean = options.beta1 * mean + (1 - options.beta1) * gradient
    square = options.beta2 * square + (1 - options.beta2) * gradient * gradient
    correction = sqrt(1 - options.beta2**step.count)
    epsilon = options.epsilon * (correction if options.epsilon_placement == "torch" else 1)
    size = step.rate * correction / (1 - options.beta1**step.count)
    return step.weight - size * mean / (sqrt(square) + epsilon), mean, square


def adamw(step: Step, mean: Array, square: Array) -> tuple[Array, ...]:
    shrunk = step.weight * (1 - step.rate * step.decay) if step.decay else step.weight
    return adam(step._replace(weight=shrunk, decay=0.0), mean, square)


def lars(step: Step, velocity: Array) -> tuple[Array, ...]:
    xp, options, change = step.xp, step.options, step.gradient
    if len(step.weight.shape) > 1:
        size, slope = (xp.sqrt(xp.sum(each * each)) for each in (step.weight, step.gradient))
        trust = options.lars_trust * size / (slope + step.decay * size + options.epsilon)
        change = xp.where(size * slope > 0, trust, 1.0) * step.decayed_gradient
    velocity = options.momentum * velocity + step.rate * change
    return step.weight - velocity, velocity


class Rule(NamedTuple):
    formula: Callable[..., tuple[Array, ...]]  # gives the new weight, then the new slots
    slots: tuple[str, ...]
    default_rate: float | None = None  # None: the model's own


RULES = {
    "sgd": Rule(sgd, ()),
    "momentum": Rule(momentum, ("velocity",)),
    "rmsprop": Rule(rmsprop, ("velocity", "square"), 1e-5),
    "adam": Rule(adam, ("mean", "square"), 1e-4),
    "adamw": Rule(adamw, ("mean", "square"), 1e-4),
    "lars": Rule(lars, ("velocity",)),
}
