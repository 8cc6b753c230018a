"""Training in MXNet: a cached graph with static memory, which is what Gluon's hybridize makes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from trainmark.frameworks.graph_trainer import GraphTrainer
from trainmark.frameworks.mxnet.operators import Operators, Symbol
from trainmark.models import Graph
from trainmark.training.config import TrainConfig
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

Array = Any


class Optimizer:
    def __init__(self, updater: Updater, variables: Variables) -> None:
        self._updater, self._variables = updater, variables
        self.fused = updater.config.optimizer in ("sgd", "momentum") and not updater.scales_loss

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
        # Two kernel calls for each weight, where Gluon makes one, keep a resumed run exact.
        for name, gradient in gradients.items():
            weight = variables[name]
            if decay := updater.decay[name]:
                _scale_and_add(gradient, 1, weight, decay)
            if updater.config.optimizer == "momentum":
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


class MXNetTrainer(GraphTrainer):
    filters_last = False

    def __init__(self, config: TrainConfig, graph: Graph, index: int = 0) -> None:
        self._context = mx.gpu(index) if config.device == "gpu" else mx.cpu(index)
        super().__init__(config, graph, ARRAYS)
        self._optimizer = Optimizer(self.updater, self.variables)
        static = config.spec.preset == "tuned"
        self._flags = [("static_alloc", static), ("static_shape", static)]
        self.settings |= {
            "fused_optimizer": config.spec.trains and self._optimizer.fused,
            **dict(self._flags),
        }
        # On a CPU MXNet averages the biased variance. That is ours times a constant.
        self._variance_factors = {
            layer.weights["variance"]: 1 - 1 / (config.batch_size * math.prod(layer.shape[:-1]))
            for layer in graph.layers
            if layer.kind == "batch_norm" and config.spec.trains and not self.on_gpu
        }
        for key, factor in self._variance_factors.items():
            self.variables[key] *= factor
        for name in graph.trainable if config.spec.trains else ():
            self.variables[name].attach_grad("add" if config.spec.accumulate > 1 else "write")
        self._build_graphs()
        self._batches, self._drops = 0, graph.has("dropout")

    def _build_graphs(self) -> None:
        operators = Operators("float16" if self.config.precision == "fp16" else "float32")
        weights = {name: mx.sym.var(name) for name in self.graph.parameters}
        outputs = self.graph.all_outputs(operators, weights, mx.sym.var("inputs"))
        logits = outputs[-1].astype("float32")
        loss = -mx.sym.pick(mx.sym.log_softmax(logits), mx.sym.var("labels")).mean()
        loss = loss if self.config.loss == "cross_entropy" else logits.mean()
        self._loss = self._cached_op([loss, mx.sym.BlockGrad(logits)])
        self._logits = self._cached_op([logits])
        self._outputs = self._cached_op([mx.sym.identity(each) for each in outputs])

    def _cached_op(self, outputs: list[Symbol]) -> Callable[..., Any]:
        symbol = mx.sym.Group(outputs)
        names = symbol.list_inputs()
        fed = [index for index, name in enumerate(names) if name in ("inputs", "labels")]
        held = [index for index in range(len(names)) if index not in fed]
        operator = mx.nd.CachedOp(
            symbol, [("data_indices", fed), ("param_indices", held), *self._flags]
        )
        variables = self.variables
        return lambda **given: operator(*(given[n] if n in given else variables[n] for n in names))

    def train(self, inputs: Array, labels: Array, lr: float | None) -> tuple[Array, Array]:
        outcome = self.differentiate(inputs, labels)
        if lr is not None:
            self.update(lr)
        self._finish_step(None)
        return outcome

    def differentiate(self, inputs: Array, labels: Array, share: float = 1) -> tuple[Array, Array]:
        if self._drops:  # from the count alone, so that a resume repeats it
            mx.random.seed(
                (self.spec.seed * 1_000_003 + self._batches * 257 + self._context.device_id)
                % 2**31,
                self._context,
            )
        self._batches += 1
        with mx.autograd.record():
            loss, logits = self._loss(inputs=inputs, labels=labels)
            objective = self.updater.objective(self.variables, loss if share == 1 else loss * share)
        objective.backward()
        return loss.detach(), logits.detach() if self.spec.train_accuracy else None

    def gradients(self) -> dict[str, Array]:
        return {name: self.variables[name].grad for name in self.updater.decay}

    def update(self, lr: float) -> None:
        gradients = self.gradients()
        self._optimizer.step(gradients, lr)
        for gradient in gradients.values() if self.spec.accumulate > 1 else ():
            gradient[:] = 0

    def forward(self, inputs: Array) -> Array:
        return self._finish_step(self.infer(inputs))

    def infer(self, inputs: Array) -> Array:
        unbiased = {key: self.variables[key] / each for key, each in self._variance_factors.items()}
        return self._logits(inputs=inputs, **unbiased)

    def _finish_step(self, result: Any) -> Any:
        if not self.on_gpu:
            self.wait()
        return result

    def wait(self) -> None:
        mx.nd.waitall()

    def place_inputs(self, inputs: NDArray[Any]) -> Array:
        images = self.new_variable(inputs).transpose((0, 3, 1, 2))
        shift = self.new_variable(self.pixel_shift).reshape((1, -1, 1, 1))
        return images.astype("float32") * self.pixel_scale - shift

    def place_labels(self, labels: NDArray[np.int64]) -> Array:
        return self.new_variable(labels.astype(np.float32))

    def read(self, arrays: Sequence[Array]) -> NDArray[Any]:
        return np.array([each.asnumpy() for each in arrays], np.float32)

    def new_variable(self, value: NDArray[Any]) -> Array:
        return mx.nd.array(np.atleast_1d(value), self._context, value.dtype)

    def read_variable(self, key: str) -> NDArray[Any]:
        value: NDArray[Any] = self.variables[key].asnumpy()
        if key in self._variance_factors:  # in fp64, so that a resume gets the same bits back
            return value.astype(np.float64) / self._variance_factors[key]
        return value.reshape(()) if key.startswith("counter/") else value

    def write_variable(self, key: str, value: NDArray[Any]) -> None:
        self.variables[key][:] = np.atleast_1d(value * self._variance_factors.get(key, 1))
        if key == UPDATES:
            self._batches = int(value) * self.spec.accumulate

    def layer_outputs(self, inputs: Array) -> list[NDArray[Any]]:
        with mx.autograd.train_mode():
            outputs = [each.asnumpy() for each in self._outputs(inputs=inputs)]
        return [np.moveaxis(each, 1, -1) for each in outputs]

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        mx.profiler.set_config(filename=str(path), profile_all=True, continuous_dump=False)
        mx.profiler.set_state("run")
        yield
        mx.profiler.set_state("stop")
        mx.profiler.dump()
