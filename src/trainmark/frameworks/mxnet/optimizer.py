"""The weight update in MXNet: its fused kernels for SGD, and our formulas for the rest."""

from typing import Any

import mxnet as mx
import numpy as np

from trainmark.training.rules import Arrays
from trainmark.training.update import UPDATES, Updater, Variables

# On `mx.np` arrays, which unlike `mx.nd` ones can be scalars and broadcast in `where`.
ARRAYS = Arrays(
    lambda x: mx.np.sqrt(x),
    lambda x: x.sum(),
    lambda x, low, high: x.clip(low, high),
    lambda condition, x, y: mx.np.where(condition, x, y),
    lambda x: x - x == 0,
    lambda x, dtype: x.astype(dtype, copy=False),
    np.float32,
)

# The kernel's buffer holds −rate · velocity, which a rate of zero would wipe out.
_SMALLEST_RATE = 1e-15


class Optimizer:
    def __init__(self, updater: Updater, variables: Variables) -> None:
        self._updater, self._variables, spec = updater, variables, updater.spec
        plain = spec.optimizer in ("sgd", "momentum") and not spec.nesterov
        self.fused = plain and not updater.scales_loss
        self.velocity_factor = 1.0  # a stored velocity over the formula's

    def step(self, gradients: Variables, rate: float) -> None:
        with mx.util.np_shape(True):
            if self.fused:
                self._apply_fused(gradients, rate)
            else:
                views = _as_numpy(self._variables)
                for key, value in self._updater.changes(views, _as_numpy(gradients), rate):
                    value.reshape(views[key].shape).copyto(views[key])

    def _apply_fused(self, gradients: Variables, rate: float) -> None:
        updater, variables, spec = self._updater, self._variables, self._updater.spec
        if spec.clip_norm or spec.clip_value:
            clipped, _ = updater.prepare(_as_numpy(variables), _as_numpy(gradients))
            gradients = {name: each.as_nd_ndarray() for name, each in clipped.items()}
        variables[UPDATES].__iadd__(1)
        if spec.optimizer == "sgd":
            for name, gradient in gradients.items():
                weight = variables[name]
                mx.nd.sgd_update(weight, gradient, lr=rate, wd=updater.decay[name], out=weight)
            return
        rate = max(rate, _SMALLEST_RATE)
        common = {"lr": rate, "momentum": spec.momentum * -rate / self.velocity_factor}
        self.velocity_factor = -rate
        for name, gradient in gradients.items():
            weight, velocity = variables[name], variables[f"velocity/{name}"]
            mx.nd.sgd_mom_update(
                weight, gradient, velocity, wd=updater.decay[name], out=weight, **common
            )


def _as_numpy(arrays: Variables) -> dict[str, Any]:
    return {key: each.as_np_ndarray() for key, each in arrays.items()}
