"""MXNet on several devices: a trainer on each, whose gradients its local KVStore sums."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from trainmark.frameworks.mxnet.trainer import Array, MXNetTrainer
from trainmark.models import Graph
from trainmark.training.config import TrainConfig


class KVStoreTrainer(MXNetTrainer):
    """It is itself the first device's trainer."""

    def __init__(self, config: TrainConfig, graph: Graph) -> None:
        super().__init__(config, graph)
        self._others = [
            MXNetTrainer(config, graph, index) for index in range(1, config.device_count)
        ]
        self._replicas = [self, *self._others]
        self._store = None
        if config.spec.trains and config.spec.strategy == "allreduce":
            self._store = mx.kv.create("device" if self.on_gpu else "local")
            self._store.init(list(graph.trainable), list(self.gradients().values()))

    def train(self, inputs: Array, labels: Array, lr: float | None) -> tuple[Array, Array]:
        share = 1 if self._store is None else 1 / len(self._replicas)
        batches = zip(self._replicas, inputs, labels, strict=True)
        losses, logits = zip(
            *(each.differentiate(x, y, share) for each, x, y in batches), strict=True
        )
        if lr is not None and self._store is not None:
            every = [list(replica.gradients().values()) for replica in self._replicas]
            by_weight = list(map(list, zip(*every, strict=True)))
            self._store.pushpull(list(self.graph.trainable), by_weight, out=by_weight)
        for replica in self._replicas if lr is not None else ():
            replica.update(lr or 0.0)
        self._finish_step(None)
        return self._concat(losses).mean(), self._concat(
            logits
        ) if self.spec.train_accuracy else None

    def forward(self, inputs: Array) -> Array:
        batches = zip(self._replicas, inputs, strict=True)
        return self._finish_step(self._concat([replica.infer(batch) for replica, batch in batches]))

    def _concat(self, parts: Any) -> Array:
        return mx.nd.concat(*(part.as_in_context(self._context) for part in parts), dim=0)

    def place_inputs(self, inputs: NDArray[Any]) -> Array:
        parts = zip(self._replicas, np.split(inputs, len(self._replicas)), strict=True)
        return [MXNetTrainer.place_inputs(replica, part) for replica, part in parts]

    def place_labels(self, labels: NDArray[np.int64]) -> Array:
        parts = zip(self._replicas, np.split(labels, len(self._replicas)), strict=True)
        return [MXNetTrainer.place_labels(replica, part) for replica, part in parts]

    def write_variable(self, key: str, value: NDArray[Any]) -> None:
        for replica in self._replicas:
            MXNetTrainer.write_variable(replica, key, value)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        others = [
            (each.variables[name], name) for each in self._others for name in self.graph.parameters
        ]
        own = [variable.copy() for variable, _ in others]
        for variable, name in others:
            self.variables[name].copyto(variable)
        yield
        for (variable, _), value in zip(others, own, strict=True):
            value.copyto(variable)
