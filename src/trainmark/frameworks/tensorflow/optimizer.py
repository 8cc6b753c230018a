"""The weight update in TensorFlow: its fused kernels where they compute our formula."""

from typing import Any

import tensorflow as tf

from trainmark.training.optimizers import UPDATES, Arrays, Updater, Variables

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


def apply_gradients(updater: Updater, variables: Variables, gradients: Variables, lr: Any) -> None:
    if has_fused_kernel(updater):
        count = variables[UPDATES].assign_add(1)
        for name, gradient in updater.prepare(variables, gradients)[0].items():
            _apply_fused(updater, variables, name, gradient, lr, count)
    else:
        for key, value in updater.changes(variables, gradients, lr):
            variables[key].assign(value)


def _apply_fused(
    updater: Updater, variables: Variables, name: str, gradient: Any, lr: Any, count: Any
) -> None:
    spec, weight, decay = updater.spec, variables[name], updater.decay[name]
    optimizer_state = [variables[key].handle for key in updater.state_keys(name)]
    if decay and spec.optimizer == "adamw":
        weight.assign(weight * (1 - lr * decay))
    elif decay:
        gradient += decay * weight
    if spec.optimizer == "sgd":
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=lr, delta=gradient)
        return
    common = {"var": weight.handle, "lr": lr, "grad": gradient}
    if spec.optimizer == "momentum":
        tf.raw_ops.ResourceApplyMomentum(
            **common, accum=optimizer_state[0], momentum=spec.momentum, use_nesterov=spec.nesterov
        )
    elif spec.optimizer == "rmsprop":
        tf.raw_ops.ResourceApplyRMSProp(
            **common,
            mom=optimizer_state[0],
            ms=optimizer_state[1],
            rho=spec.rmsprop_decay,
            momentum=spec.momentum,
            epsilon=spec.epsilon,
        )
    else:
        correction = tf.sqrt(1 - spec.beta2**count) if spec.epsilon_placement == "torch" else 1
        tf.raw_ops.ResourceApplyAdam(
            **common,
            m=optimizer_state[0],
            v=optimizer_state[1],
            beta1=spec.beta1,
            beta2=spec.beta2,
            beta1_power=spec.beta1**count,
            beta2_power=spec.beta2**count,
            epsilon=spec.epsilon * correction,
        )
