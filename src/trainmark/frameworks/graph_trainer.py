"""What the frameworks that train layer graphs alone have in common."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.models import Graph
from trainmark.models.weights import initial_weights
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Array, Arrays, weight_name
from trainmark.training.trainer import Trainer, make_updater


class GraphTrainer(Trainer):
    # Whether convolution filters are kept as (height, width, inputs, outputs).
    filters_last = True

    def __init__(self, config: TrainConfig, graph: Graph, arrays: Arrays) -> None:
        super().__init__(config)
        self.graph = graph
        is_norm = {name: each.use == "norm" for name, each in graph.trainable.items()}
        self.updater = make_updater(arrays, config, is_norm)
        self.variables = {}
        for name, value in initial_weights(graph, config.spec.seed):
            half = config.spec.fp16_variables and graph.parameters[name].use == "weight"
            self._add(name, value.astype(np.float16) if half else value)
        for key, fill in self.updater.initial_optimizer_state().items():
            self._add(key, np.full(graph.parameters[weight_name(key)].shape, fill, np.float32))
        for key, number in self.updater.initial_counters().items():
            self._add(key, np.array(number, np.float32))

    @abstractmethod
    def new_variable(self, value: NDArray[Any]) -> Array: ...

    @abstractmethod
    def read_variable(self, key: str) -> NDArray[Any]:
        """In the framework's own form; it may share the variable's memory."""

    @abstractmethod
    def write_variable(self, key: str, value: NDArray[Any]) -> None: ...

    def _add(self, key: str, value: NDArray[Any]) -> None:
        self.variables[key] = self.new_variable(self._own_form(value))

    def _own_form(self, value: NDArray[Any]) -> NDArray[Any]:
        moves = value.ndim == 4 and self.filters_last
        return np.ascontiguousarray(value.transpose(2, 3, 1, 0)) if moves else value

    def export(self, key: str) -> NDArray[Any]:
        value = self.read_variable(key)
        moves = value.ndim == 4 and self.filters_last
        return np.array(value.transpose(3, 2, 0, 1) if moves else value, order="C")

    def assign(self, key: str, value: NDArray[Any]) -> None:
        self.write_variable(key, self._own_form(value))
