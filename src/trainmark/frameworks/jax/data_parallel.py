"""JAX on several devices: the step runs on each under `shard_map`, with a first axis of devices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.frameworks.jax.operators import Array
from trainmark.frameworks.jax.trainer import JaxTrainer
from trainmark.models import Graph
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Variables

AXIS = "devices"


class DataParallelTrainer(JaxTrainer):
    def __init__(self, config: TrainConfig, graph: Graph) -> None:
        self._count = config.device_count
        if jax.device_count() < self._count:
            raise UsageError(f"JAX finds {jax.device_count()} device(s), not {self._count}.")
        self._mesh = Mesh(jax.devices()[: self._count], (AXIS,))
        self._split = PartitionSpec(AXIS)  # type: ignore[no-untyped-call]
        super().__init__(config, graph)

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def on_one(*arguments: Any) -> Any:
            outputs = function(*jax.tree.map(lambda x: x[0] if jnp.ndim(x) else x, arguments))
            return jax.tree.map(lambda x: x[None], outputs)

        def on_all(*arguments: Any) -> Any:
            whole = PartitionSpec()  # type: ignore[no-untyped-call]
            ways = jax.tree.map(lambda x: self._split if jnp.ndim(x) else whole, arguments)
            mapped = jax.shard_map(
                on_one, mesh=self._mesh, in_specs=ways, out_specs=self._split, check_vma=False
            )
            return mapped(*arguments)

        return super()._compile(on_all, **options)

    def _replica(self) -> Array:
        return jax.lax.axis_index(AXIS)

    def _all_reduce(self, gradients: Variables) -> Variables:
        if self.spec.strategy == "independent":
            return gradients
        averaged: Variables = jax.lax.pmean(gradients, AXIS)  # type: ignore[no-untyped-call]
        return averaged

    def _put(self, stacked: NDArray[Any]) -> Array:
        return jax.device_put(stacked, NamedSharding(self._mesh, self._split), may_alias=False)

    def place_inputs(self, inputs: NDArray[Any]) -> Array:
        if inputs.dtype != np.uint8:
            return self.place_labels(inputs)
        return self._scale_pixels(self._put(inputs.reshape(self._count, -1, *inputs.shape[1:])))

    def place_labels(self, labels: NDArray[np.int64]) -> Array:
        return self._put(labels.astype(np.int32).reshape(self._count, -1, *labels.shape[1:]))

    def read(self, arrays: Sequence[Array]) -> NDArray[Any]:
        """The devices' scalars are averaged, and their batches joined."""
        stacked = super().read(arrays)
        if stacked.ndim > 2:
            return stacked.reshape(len(stacked), -1, *stacked.shape[3:])
        return stacked.mean(1) if stacked.ndim == 2 else stacked

    def squared_weights(self) -> Array:
        return super().squared_weights() / self._count

    def new_variable(self, value: NDArray[Any]) -> Array:
        return self._put(np.stack([value] * self._count))

    def read_variable(self, key: str) -> NDArray[Any]:
        return np.asarray(self.variables[key].addressable_data(0))[0, ...]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        own = self.variables
        first = {
            name: self.new_variable(self.read_variable(name)) for name in self.graph.parameters
        }
        self.variables = own | first
        yield
        self.variables = own
