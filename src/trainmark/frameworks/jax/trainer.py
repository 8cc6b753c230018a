"""Training in JAX: one jitted step, whose buffers are donated."""

import contextlib
import gzip
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from trainmark.frameworks.graph_trainer import GraphTrainer
from trainmark.frameworks.jax.chunked_loss import summed_loss
from trainmark.frameworks.jax.operators import Array, Operators
from trainmark.models import Graph
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import UPDATES, Arrays, Variables
from trainmark.training.trainer import IGNORED_LABEL

ARRAYS = Arrays(jnp.sqrt, jnp.sum, jnp.clip, jnp.where, jnp.isfinite, jnp.astype, jnp.float32)


class JaxTrainer(GraphTrainer):
    def __init__(self, config: TrainConfig, graph: Graph) -> None:
        # JAX's default lets a GPU round fp32 to TF32.
        precision = {"fp32": "highest", "tf32": "tensorfloat32"}.get(config.precision or "")
        on_gpu = config.device == "gpu"
        if precision and on_gpu:
            jax.config.update("jax_default_matmul_precision", precision)  # type: ignore[no-untyped-call]
        super().__init__(config, graph, ARRAYS)
        self.settings |= {"matmul_precision": precision} if precision and on_gpu else {}
        if config.spec.trains:
            self.settings["optax"] = self._use_optax()
        self._carried: Variables | None = None
        self._batch_in_step = 0
        self._last: Array = None
        self._step = self._compile(self._compute_step, donate_argnums=(0, 1))
        self._infer = self._compile(self._compute_logits)
        self._held_out_loss = self._compile(self._compute_held_out_loss)
        self._outputs = self._compile(self._compute_outputs)
        self._scale_pixels = self._compile(
            lambda x: x.astype(jnp.float32) * self.pixel_scale - self.pixel_shift
        )

    def _use_optax(self) -> str | None:
        """Its version, or None where our own formula runs."""
        try:
            from trainmark.frameworks.jax.optimizer import VERSION, optax_formula
        except (ImportError, AttributeError):  # it is missing, or made for another JAX
            return None
        if formula := optax_formula(self.config):
            self.updater.optimizer = self.updater.optimizer._replace(formula=formula)
        return VERSION if formula else None

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jax.jit(function, **options) if self.config.compile else function

    def _replica(self) -> Array:
        return 0

    def _all_reduce(self, gradients: Variables) -> Variables:
        return gradients

    def _chunked_loss(
        self, operators: Operators, weights: Variables, inputs: Array, labels: Array
    ) -> Array:
        operators.skipped_head = layer = self.graph.layers[-1]
        hidden = self.graph.evaluate(operators, weights, inputs)
        head = {role: weights[name] for role, name in layer.weights.items()}
        return summed_loss(hidden, head, labels, self.config.device)

    def _loss_and_logits(
        self, operators: Operators, weights: Variables, inputs: Array, labels: Array
    ) -> tuple[Array, Array]:
        is_cross_entropy = self.config.loss == "cross_entropy"
        if self.graph.has_language_head and is_cross_entropy and not self.spec.train_accuracy:
            count = jnp.maximum((labels != IGNORED_LABEL).sum(), 1)
            return self._chunked_loss(operators, weights, inputs, labels) / count, None
        logits = self.graph.evaluate(operators, weights, inputs)
        if not is_cross_entropy:
            return logits.astype(jnp.float32).mean(), logits
        likelihoods = jax.nn.log_softmax(logits.astype(jnp.float32))
        return -jnp.take_along_axis(likelihoods, labels[..., None], -1).mean(), logits

    def _compute_held_out_loss(self, weights: Variables, inputs: Array, labels: Array) -> Array:
        return self._chunked_loss(Operators(self.config, training=False), weights, inputs, labels)

    def _compute_logits(self, weights: Variables, inputs: Array) -> Array:
        return self.graph.evaluate(Operators(self.config, training=False), weights, inputs)

    def _compute_outputs(self, weights: Variables, inputs: Array) -> list[Array]:
        return self.graph.all_outputs(Operators(self.config, training=True), weights, inputs)

    def _compute_step(
        self,
        variables: dict[str, Array],
        carried: Variables | None,
        inputs: Array,
        labels: Array,
        lr: Array,
        batch_in_step: Array,
    ) -> tuple[Variables, Variables | None, Array, Array]:
        key = None
        if self.graph.has("dropout"):  # from the counts alone, so that a resume repeats it
            key = jax.random.fold_in(jax.random.key(self.spec.seed), variables[UPDATES].astype(int))
            key = jax.random.fold_in(key, batch_in_step + self._replica() * self.spec.accumulate)

        def objective(trainable: dict[str, Array]) -> tuple[Array, Any]:
            operators = Operators(self.config, training=True, key=key)
            loss, logits = self._loss_and_logits(operators, variables | trainable, inputs, labels)
            return self.updater.objective(variables, loss), (loss, logits, operators.statistics)

        trainable = {name: variables[name] for name in self.graph.trainable}
        gradients, (loss, logits, statistics) = jax.grad(objective, has_aux=True)(trainable)
        if carried is not None:
            gradients = jax.tree.map(jnp.add, carried, gradients)
        variables = variables | statistics
        logits = logits if self.spec.train_accuracy else None
        if lr is None:
            return variables, gradients, loss, logits
        gradients = self._all_reduce(gradients)
        return (
            variables | dict(self.updater.changes(variables, gradients, lr)),
            None,
            loss,
            logits,
        )

    def train(self, inputs: Array, labels: Array, lr: float | None) -> tuple[Array, Array]:
        self.variables, self._carried, loss, logits = self._step(
            self.variables, self._carried, inputs, labels, lr, self._batch_in_step
        )
        self._batch_in_step = self._batch_in_step + 1 if lr is None else 0
        return self._finish_step(loss), logits

    def forward(self, inputs: Array) -> Array:
        return self._finish_step(self._infer(self._weights(), inputs))

    def summed_loss(self, tokens: NDArray[Any], labels: NDArray[np.int64]) -> tuple[float, int]:
        batch = self.place_inputs(tokens), self.place_labels(labels)
        by_device = np.asarray(self._held_out_loss(self._weights(), *batch))
        return float(by_device.sum()), int((labels != IGNORED_LABEL).sum())

    def _weights(self) -> Variables:
        return {name: self.variables[name] for name in self.graph.parameters}

    def _finish_step(self, result: Array) -> Array:
        self._last = result
        if not self.on_gpu:
            self.wait()
        return result

    def wait(self) -> None:
        jax.block_until_ready((self._last, self.variables[UPDATES]))  # type: ignore[no-untyped-call]

    def place_inputs(self, inputs: NDArray[Any]) -> Array:
        return self._scale_pixels(inputs) if inputs.dtype == np.uint8 else self.place_labels(inputs)

    def place_labels(self, labels: NDArray[np.int64]) -> Array:
        return jax.device_put(labels.astype(np.int32))

    def read(self, arrays: Sequence[Array]) -> NDArray[Any]:
        return np.array(jax.device_get(list(arrays)), np.float32)

    def new_variable(self, value: NDArray[Any]) -> Array:
        return jax.device_put(value, may_alias=False)

    def read_variable(self, key: str) -> NDArray[Any]:
        return np.asarray(self.variables[key])

    def write_variable(self, key: str, value: NDArray[Any]) -> None:
        self.variables[key] = self.new_variable(value.astype(self.variables[key].dtype))

    def layer_outputs(self, inputs: Array) -> list[NDArray[Any]]:
        return [self.read([each])[0] for each in self._outputs(self.variables, inputs)]

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, create_perfetto_trace=True):
                yield
            trace = next(Path(folder).rglob("perfetto_trace.json.gz"))
            path.write_bytes(gzip.decompress(trace.read_bytes()))
