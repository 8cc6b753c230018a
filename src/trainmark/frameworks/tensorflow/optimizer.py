"""The weight update in TensorFlow: its fused kernels where they compute our formula."""

from typing import Any

import tensorflow as tf

from trainmark.training.rules import Arrays
from trainmark.training.update import UPDATES, Updater, Variables

ARRAYS = Arrays(
    tf.sqrt, tf.reduce_sum, tf.clip_by_value, tf.where, tf.math.is_finite, tf.cast, tf.float32
)


def has_fused_kernel(updater: Updater) -> bool:
    """None of them can skip a step, and under XLA the formulas are fused anyway."""
    spec = updater.spec
    other_form = spec.optimizer == "rmsprop" and spec.epsilon_placement == "torch"
    return not (
        spec.optimizer == "lars" or other_form or updater.scales_loss or updater.config.compile
    )


def apply_gradients(
    updater: Updater, variables: Variables, gradients: Variables, rate: Any
) -> None:
    if has_fused_kernel(updater):
        count = variables[UPDATES].assign_add(1)
        for name, gradient in updater.prepare(variables, gradients)[0].items():
            _apply_fused(updater, variables, name, gradient, rate, count)
    else:
        for key, value in updater.changes(variables, gradients, rate):
            variables[key].assign(value)


def _apply_fused(
    updater: Updater, variables: Variables, name: str, gradient: Any, rate: Any, count: Any
) -> None:
    spec, weight, decay = updater.spec, variables[name], updater.decay[name]
    slots = [variables[key].handle for key in updater.slot_keys(name)]
    if decay and spec.optimizer == "adamw":
        weight.assign(weight * (1 - rate * decay))
    elif decay:
        gradient += decay * weight
    if spec.optimizer == "sgd":
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=rate, delta=gradient)
        return
    common = {"var": weight.handle, "lr": rate, "grad": gradient}
    if spec.optimizer == "momentum":
        tf.raw_ops.ResourceApplyMomentum(
            **common, accum=slots[0], momentum=spec.momentum, use_nesterov=spec.nesterov
        )
    elif spec.optimizer == "rmsprop":
        tf.raw_ops.ResourceApplyRMSProp(
            **common,
            mom=slots[0],
            ms=slots[1],
            rho=spec.rmsprop_decay,
            momentum=spec.momentum,
            epsilon=spec.epsilon,
        )
    else:
        correction = tf.sqrt(1 - spec.beta2**count) if spec.epsilon_placement == "torch" else 1
        tf.raw_ops.ResourceApplyAdam(
            **common,
            m=slots[0],
            v=slots[1],
            beta1=spec.beta1,
            beta2=spec.beta2,
            beta1_power=spec.beta1**count,
            beta2_power=spec.beta2**count,
            epsilon=spec.epsilon * correction,
        )
