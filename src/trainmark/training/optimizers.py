"""The optimizers' formulas on any framework's arrays, with loss scaling and gradient clipping.

Nothing here reads a value, so it can be traced by a compiler and never waits for the device.

Variables have one flat naming in every framework and in checkpoints: `conv_1.weight` for a weight,
`velocity/conv_1.weight` for its optimizer state, and `counter/updates` for a counter.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from trainmark.spec.tf_cnn_options import TfCnnOptimizerOptions
from trainmark.training.config import TrainConfig

Array = Any

UPDATES = "counter/updates"
LOSS_SCALE = "counter/loss_scale"
CLEAN_STEPS = "counter/clean_steps"
SKIPPED_STEPS = "counter/skipped_steps"

# In checkpoints: a gradient that waits to be applied, and the weights that a worker trails with.
LATE, STAGED = "late/", "staged/"

LOSS_SCALE_RANGE = (2.0**-14, 2.0**24)

Variables = Mapping[str, Array]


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
    lr: Array
    count: Array  # of updates, this one included

    @property
    def decayed_gradient(self) -> Array:
        return self.gradient + self.decay * self.weight if self.decay else self.gradient


def sgd(step: Step) -> tuple[Array, ...]:
    return (step.weight - step.lr * step.decayed_gradient,)


def momentum(step: Step, velocity: Array) -> tuple[Array, ...]:
    mu, gradient = step.options.momentum, step.decayed_gradient
    velocity = mu * velocity + gradient
    direction = gradient + mu * velocity if step.options.nesterov else velocity
    return step.weight - step.lr * direction, velocity


def rmsprop(step: Step, velocity: Array, square: Array) -> tuple[Array, ...]:
    options, gradient, sqrt = step.options, step.decayed_gradient, step.xp.sqrt
    square = options.rmsprop_decay * square + (1 - options.rmsprop_decay) * gradient * gradient
    velocity = options.momentum * velocity
    if options.epsilon_placement == "tensorflow":
        velocity = velocity + step.lr * gradient / sqrt(square + options.epsilon)
        return step.weight - velocity, velocity, square
    velocity = velocity + gradient / (sqrt(square) + options.epsilon)
    return step.weight - step.lr * velocity, velocity, square


def adam(step: Step, mean: Array, square: Array) -> tuple[Array, ...]:
    options, gradient, sqrt = step.options, step.decayed_gradient, step.xp.sqrt
    mean = options.beta1 * mean + (1 - options.beta1) * gradient
    square = options.beta2 * square + (1 - options.beta2) * gradient * gradient
    correction = sqrt(1 - options.beta2**step.count)
    epsilon = options.epsilon * (correction if options.epsilon_placement == "torch" else 1)
    size = step.lr * correction / (1 - options.beta1**step.count)
    return step.weight - size * mean / (sqrt(square) + epsilon), mean, square


def adamw(step: Step, mean: Array, square: Array) -> tuple[Array, ...]:
    shrunk = step.weight * (1 - step.lr * step.decay) if step.decay else step.weight
    return adam(step._replace(weight=shrunk, decay=0.0), mean, square)


def lars(step: Step, velocity: Array) -> tuple[Array, ...]:
    xp, options, change = step.xp, step.options, step.gradient
    if len(step.weight.shape) > 1:
        size, slope = (xp.sqrt(xp.sum(each * each)) for each in (step.weight, step.gradient))
        trust = options.lars_trust * size / (slope + step.decay * size + options.epsilon)
        change = xp.where(size * slope > 0, trust, 1.0) * step.decayed_gradient
    velocity = options.momentum * velocity + step.lr * change
    return step.weight - velocity, velocity


class OptimizerFormula(NamedTuple):
    formula: Callable[..., tuple[Array, ...]]  # gives the new weight, then the new state
    optimizer_state: tuple[str, ...]
    default_lr: float | None = None  # None: the model's own


OPTIMIZERS = {
    "sgd": OptimizerFormula(sgd, ()),
    "momentum": OptimizerFormula(momentum, ("velocity",)),
    "rmsprop": OptimizerFormula(rmsprop, ("velocity", "square"), 1e-5),
    "adam": OptimizerFormula(adam, ("mean", "square"), 1e-4),
    "adamw": OptimizerFormula(adamw, ("mean", "square"), 1e-4),
    "lars": OptimizerFormula(lars, ("velocity",)),
}


def weight_name(key: str) -> str:
    """The weight that a variable is, or holds optimizer state for."""
    return key.rpartition("/")[2]


class Updater:
    def __init__(self, xp: Arrays, config: TrainConfig, is_norm: Mapping[str, bool]) -> None:
        """`is_norm` names every trainable weight, and says whether it is a normalisation's."""
        self.xp, self.config, self.spec = xp, config, config.spec
        self.optimizer = OPTIMIZERS[config.optimizer]
        self.decay = {
            name: 0.0 if norm else self.spec.weight_decay for name, norm in is_norm.items()
        }
        self.loss_factor = 1 / self.spec.accumulate
        self.clips = bool(self.spec.clip_norm or self.spec.clip_value)
        self.is_norm = is_norm
        # Replaced where other processes hold the other weights.
        self.gradient_norm: Callable[[Variables], Array] = lambda gradients: xp.sqrt(
            sum(xp.sum(g * g) for g in gradients.values())
        )
        self.scales_loss = config.precision == "fp16" and config.spec.trains

    def state_keys(self, name: str) -> list[str]:
        return [f"{kind}/{name}" for kind in self.optimizer.optimizer_state]

    def initial_optimizer_state(self) -> dict[str, float]:
        """Each state tensor's fill value. They are fp32, and shaped like their weights."""
        keys = [key for name in self.decay for key in self.state_keys(name) if self.spec.trains]
        return {
            key: self.spec.rmsprop_initial if key.startswith("square/") else 0.0 for key in keys
        }

    def initial_counters(self) -> dict[str, float]:
        """Counters are fp32 scalars."""
        scale = self.spec.loss_scale or self.spec.initial_loss_scale
        scaling = {LOSS_SCALE: scale, CLEAN_STEPS: 0.0, SKIPPED_STEPS: 0.0}
        return {UPDATES: 0.0} | (scaling if self.scales_loss else {})

    def objective(self, variables: Variables, loss: Array) -> Array:
        """What to differentiate, for one of a step's batches."""
        if self.scales_loss:
            loss = loss * variables[LOSS_SCALE]
        return loss if self.loss_factor == 1 else loss * self.loss_factor

    def unscale(self, variables: Variables, gradients: Variables) -> tuple[Variables, Array]:
        """The true gradients, and whether they are all finite (None without a loss scale)."""
        if not self.scales_loss:
            return gradients, None
        xp, scale = self.xp, variables[LOSS_SCALE]
        gradients = {name: xp.cast(g, xp.float32) / scale for name, g in gradients.items()}
        return gradients, xp.isfinite(sum(xp.sum(g) for g in gradients.values()))

    def clip(self, variables: Variables, gradients: Variables) -> Variables:
        xp, spec = self.xp, self.spec
        if bound := spec.clip_value:
            gradients = {name: xp.clip(g, -bound, bound) for name, g in gradients.items()}
        if spec.clip_norm:
            factor = self.clip_factor(gradients)
            gradients = {name: g * factor for name, g in gradients.items()}
        return gradients

    def clip_factor(self, gradients: Variables) -> Array:
        return self.xp.clip(self.spec.clip_norm / (self.gradient_norm(gradients) + 1e-6), 0.0, 1.0)

    def prepare(self, variables: Variables, gradients: Variables) -> tuple[Variables, Array]:
        gradients, finite = self.unscale(variables, gradients)
        return self.clip(variables, gradients) if self.clips else gradients, finite

    def changes(
        self, variables: Variables, gradients: Variables, lr: Array
    ) -> Iterator[tuple[str, Array]]:
        """Every variable's next value. The caller may store each one as it comes."""
        xp = self.xp
        gradients, finite = self.prepare(variables, gradients)
        count = variables[UPDATES] + 1
        for name, gradient in gradients.items():
            keys = [name, *self.state_keys(name)]
            weight, *optimizer_state = old = [variables[key] for key in keys]
            step = Step(
                xp, self.spec, xp.cast(weight, xp.float32), gradient, self.decay[name], lr, count
            )
            for key, before, after in zip(
                keys, old, self.optimizer.formula(step, *optimizer_state), strict=True
            ):
                after = xp.cast(after, before.dtype)
                yield key, after if finite is None else xp.where(finite, after, before)
        yield from self.counters(variables, finite).items()

    def counters(self, variables: Variables, finite: Array) -> dict[str, Array]:
        xp = self.xp
        if finite is None:
            return {UPDATES: variables[UPDATES] + 1}
        applied = xp.cast(finite, xp.float32)
        changed = {
            UPDATES: variables[UPDATES] + applied,
            SKIPPED_STEPS: variables[SKIPPED_STEPS] + (1 - applied),
        }
        if self.spec.loss_scale is None:
            clean, scale = (variables[CLEAN_STEPS] + 1) * applied, variables[LOSS_SCALE]
            grows = xp.cast(clean >= self.spec.loss_scale_period, xp.float32)
            scale = xp.where(finite, scale * (1 + grows), scale / 2)
            changed[LOSS_SCALE] = xp.clip(scale, *LOSS_SCALE_RANGE)
            changed[CLEAN_STEPS] = clean * (1 - grows)
        return changed
