"""The weight update in MXNet: its fused kernels for SGD, and our formulas for the rest."""

from typing import Any

import mxnet as mx
import numpy as np

from trainmark.training.optimizers import UPDATES, Arrays, Updater, Variables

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


class Optimizer:
    def __init__(self, updater: Updater, variables: Variables) -> None:
        self._updater, self._variables, spec = updater, variables, updater.spec
        self.fused = spec.optimizer in ("sgd", "momentum") and not updater.scales_loss

    def step(self, gradients: Variables, lr: float) -> None:
        with mx.util.np_shape(True):
            if self.fused:
                self._apply_fused(gradients, lr)
            else:
                views = _as_numpy(self._variables)
                for key, value in self._updater.changes(views, _as_numpy(gradients), lr):
                    value.reshape(views[key].shape).copyto(views[key])

    def _apply_fused(self, gradients: Variables, lr: float) -> None:
        updater, variables, spec = self._updater, self._variables, self._updater.spec
        if updater.clips:
            clipped, _ = updater.prepare(_as_numpy(variables), _as_numpy(gradients))
            gradients = {name: each.as_nd_ndarray() for name, each in clipped.items()}
        variables[UPDATES].__iadd__(1)
        # MXNet's momentum kernel keeps the rate inside its buffer, which is another formula.
        for name, gradient in gradients.items():
            weight = variables[name]
            if decay := updater.decay[name]:
                _scale_and_add(gradient, 1, weight, decay)
            if spec.optimizer == "momentum":
                velocity = variables[f"velocity/{name}"]
                _scale_and_add(velocity, spec.momentum, gradient, 1)
                if spec.nesterov:
                    _scale_and_add(gradient, 1, velocity, spec.momentum)
                else:
                    gradient = velocity
            _scale_and_add(weight, 1, gradient, -lr)


def _scale_and_add(x: Any, a: float, y: Any, b: float) -> None:
    """x = a·x + b·y, in one pass of the SGD kernel."""
    mx.nd.sgd_update(x, y, lr=-b, wd=0 if a == 1 else (a - 1) / b, out=x)


def _as_numpy(arrays: Variables) -> dict[str, Any]:
    return {key: each.as_np_ndarray() for key, each in arrays.items()}
