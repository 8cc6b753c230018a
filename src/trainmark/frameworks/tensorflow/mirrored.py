"""TensorFlow on several devices, whose steps and reductions `tf.distribute` runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.frameworks.tensorflow.operators import Operators, Tensor
from trainmark.frameworks.tensorflow.trainer import SUM, TensorFlowTrainer, apply_gradients
from trainmark.models import Graph
from trainmark.training.balance import balance
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Variables, weight_name

MEAN = tf.distribute.ReduceOp.MEAN


class MirroredTrainer(TensorFlowTrainer):
    def __init__(self, config: TrainConfig, graph: Graph) -> None:
        found = tf.config.list_logical_devices(config.device.upper())
        if len(found) < config.device_count:
            raise UsageError(f"TensorFlow finds {len(found)} device(s), not {config.device_count}.")
        self._devices = [device.name for device in found[: config.device_count]]
        self._strategy = tf.distribute.MirroredStrategy(self._devices)
        super().__init__(config, graph)
        self._statistics = graph.parameters.keys() - graph.trainable.keys()
        central = self._central_variables() if config.spec.has_servers else {}
        self._replicas = [
            {
                key: central[key] if key in central else _copy(each, device)
                for key, each in self.variables_and_sums.items()
            }
            for device in self._devices
        ]
        self.variables_and_sums = self._replicas[0]
        self.variables = {key: self._replicas[0][key] for key in self.variables}
        # XLA cannot span devices, so it compiles each replica's parts apart.
        self._part: Callable[..., Any] = (
            super()._trace if config.compile else lambda function: function
        )
        self._scale_pixels = lambda parts: [
            self._scale(*pair) for pair in zip(parts, self._devices, strict=True)
        ]

    def _central_variables(self) -> Variables:
        """One copy of all but the statistics, on the CPU or balanced over the devices by size."""
        homes = self._devices if self.spec.parameter_device == "devices" else ["/CPU:0"]
        sizes = {name: int(np.prod(each.shape)) for name, each in self.graph.trainable.items()}
        groups = zip(balance(sizes, len(homes)), homes, strict=True)
        home_of = {name: home for names, home in groups for name in names}
        return {
            key: _copy(each, home_of.get(weight_name(key), homes[0]))
            for key, each in self.variables.items()
            if key not in self._statistics and not key.startswith(SUM)
        }

    def _trace(self, function: Callable[..., Any]) -> Callable[..., Any]:
        traced: Callable[..., Any] = tf.function(function, autograph=False)
        return traced

    def _on_each(self, function: Callable[[int], Any]) -> Any:
        strategy = self._strategy
        indices = strategy.experimental_distribute_values_from_function(
            lambda at: at.replica_id_in_sync_group
        )
        return strategy.run(lambda index: function(int(tf.get_static_value(index))), (indices,))

    def _concat(self, per_replica: Any) -> Tensor:
        return tf.concat(self._strategy.experimental_local_results(per_replica), 0)

    def _compute_logits(self, inputs: list[Tensor]) -> Tensor:
        def logits(variables: Variables, batch: Tensor) -> Tensor:
            return self.graph.evaluate(Operators(self.config, training=False), variables, batch)

        return self._concat(
            self._on_each(lambda i: self._part(logits)(self._replicas[i], inputs[i]))
        )

    def _compute_step(
        self, inputs: list[Tensor], labels: list[Tensor], batch_in_step: Tensor, lr: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        spec, last = self.spec, lr is not None

        def apply(variables: Variables, gradients: Variables, lr: Tensor) -> None:
            apply_gradients(self.updater, variables, gradients, lr)

        def replica_step(index: int) -> Any:
            variables, place = self._replicas[index], batch_in_step + index * spec.accumulate
            loss, logits, gradients = self._part(self.differentiate)(
                variables, inputs[index], labels[index], place, last
            )
            if last and spec.strategy == "allreduce":
                gradients = tf.distribute.get_replica_context().all_reduce(MEAN, gradients)
            if last and not spec.has_servers:
                self._part(apply)(variables, gradients, lr)
            return loss, logits, gradients

        losses, logits, gradients = self._on_each(replica_step)
        if last and spec.has_servers:
            averaged = {}
            for name, per_replica in gradients.items():
                with tf.device(self.variables[name].device):
                    averaged[name] = self._strategy.reduce(MEAN, per_replica, axis=None)
            apply(self.variables, averaged, lr)
        loss = self._strategy.reduce(MEAN, losses, axis=None)
        return loss, self._concat(logits) if spec.train_accuracy else None

    def _scale(self, pixels: Tensor, device: str) -> Tensor:
        with tf.device(device):
            return tf.cast(pixels, tf.float32) * self.pixel_scale - self.pixel_shift

    def place_labels(self, labels: NDArray[Any]) -> list[Tensor]:
        placed = []
        for part, device in zip(np.split(labels, len(self._devices)), self._devices, strict=True):
            with tf.device(device):
                placed.append(tf.identity(part))
        return placed

    def write_variable(self, key: str, value: NDArray[Any]) -> None:
        for replica in self._replicas:
            replica[key].assign(value.astype(replica[key].dtype.as_numpy_dtype))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        differing = (
            self.graph.parameters if self.spec.strategy == "independent" else self._statistics
        )
        others = [(replica[name], name) for replica in self._replicas[1:] for name in differing]
        own = [tf.identity(variable) for variable, _ in others]
        for variable, name in others:
            variable.assign(self.variables[name])
        yield
        for (variable, _), value in zip(others, own, strict=True):
            variable.assign(value)


def _copy(variable: Tensor, device: str) -> Tensor:
    with tf.device(device):
        return tf.Variable(variable.numpy())
