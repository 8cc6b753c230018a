"""Training in TensorFlow: one `tf.function`, under XLA if asked."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from trainmark.frameworks.graph_trainer import GraphTrainer
from trainmark.frameworks.tensorflow.operators import Operators, Tensor
from trainmark.models import Graph
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import UPDATES, Arrays, Updater, Variables

ARRAYS = Arrays(
    tf.sqrt, tf.reduce_sum, tf.clip_by_value, tf.where, tf.math.is_finite, tf.cast, tf.float32
)

SUM = "sum/"


def has_fused_kernel(updater: Updater) -> bool:
    """None of them can skip a step, and under XLA the formulas are fused anyway."""
    optimizer = updater.config.optimizer
    other_form = optimizer == "rmsprop" and updater.spec.epsilon_placement == "torch"
    return not (optimizer == "lars" or other_form or updater.scales_loss or updater.config.compile)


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
    if decay and updater.config.optimizer == "adamw":
        weight.assign(weight * (1 - lr * decay))
    elif decay:
        gradient += decay * weight
    if updater.config.optimizer == "sgd":
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=lr, delta=gradient)
        return
    common = {"var": weight.handle, "lr": lr, "grad": gradient}
    if updater.config.optimizer == "momentum":
        tf.raw_ops.ResourceApplyMomentum(
            **common, accum=optimizer_state[0], momentum=spec.momentum, use_nesterov=spec.nesterov
        )
    elif updater.config.optimizer == "rmsprop":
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


class TensorFlowTrainer(GraphTrainer):
    def __init__(self, config: TrainConfig, graph: Graph) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(config.precision == "tf32")
        super().__init__(config, graph, ARRAYS)
        self.settings["fused_optimizer"] = config.spec.trains and has_fused_kernel(self.updater)
        self.variables_and_sums = self.variables | self._new_sums()
        self._batch_in_step = 0
        self._accumulate = self._trace(self._compute_step)
        self._step = self._trace(self._compute_step)
        self._infer = self._trace(self._compute_logits)
        self._outputs = self._trace(self._compute_outputs)
        self._scale_pixels = self._trace(
            lambda x: tf.cast(x, tf.float32) * self.pixel_scale - self.pixel_shift
        )

    def _new_sums(self) -> dict[str, Tensor]:
        """Where the gradients of a step's earlier batches are kept."""
        names = self.graph.trainable if self.spec.accumulate > 1 else ()
        return {SUM + name: tf.Variable(tf.zeros_like(self.variables[name])) for name in names}

    def _trace(self, function: Callable[..., Any]) -> Callable[..., Any]:
        traced: Callable[..., Any] = tf.function(
            function, autograph=False, jit_compile=self.config.compile
        )
        return traced

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        return self.graph.evaluate(Operators(self.config, training=False), self.variables, inputs)

    def _compute_outputs(self, inputs: Tensor) -> list[Tensor]:
        return self.graph.all_outputs(Operators(self.config, training=True), self.variables, inputs)

    def _compute_step(
        self, inputs: Tensor, labels: Tensor, batch_in_step: Tensor, lr: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        variables = self.variables_and_sums
        loss, logits, gradients = self.differentiate(
            variables, inputs, labels, batch_in_step, lr is not None
        )
        if lr is not None:
            apply_gradients(self.updater, variables, gradients, lr)
        return loss, logits

    def differentiate(
        self,
        variables: Variables,
        inputs: Tensor,
        labels: Tensor,
        batch_in_step: Tensor,
        last: bool,
    ) -> tuple[Tensor, Tensor, Variables]:
        """The loss, the logits if wanted, and the gradients of the step's batches so far."""
        spec = self.spec
        # From the counts alone, so that a resume repeats it.
        batch = tf.cast(variables[UPDATES], tf.int64) * spec.accumulate * self.config.device_count
        seed = tf.stack([spec.seed << 20, batch + batch_in_step])
        operators = Operators(self.config, training=True, seed=seed)
        with tf.GradientTape() as tape:
            logits = self.graph.evaluate(operators, variables, inputs)
            wide = tf.cast(logits, tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, wide))
            loss = loss if self.config.loss == "cross_entropy" else tf.reduce_mean(wide)
            objective = self.updater.objective(variables, loss)
        found = tape.gradient(objective, {name: variables[name] for name in self.graph.trainable})
        gradients = {name: tf.convert_to_tensor(each) for name, each in found.items()}
        for name, value in operators.statistics.items():
            variables[name].assign(value)
        for name in gradients if spec.accumulate > 1 else ():
            gradients[name] += (total := variables[SUM + name])
            total.assign(tf.zeros_like(total) if last else gradients[name])
        return loss, logits if spec.train_accuracy else None, gradients

    def train(self, inputs: Tensor, labels: Tensor, lr: float | None) -> Any:
        batch = (inputs, labels, tf.constant(self._batch_in_step, tf.int64))
        self._batch_in_step = self._batch_in_step + 1 if lr is None else 0
        if lr is None:
            return self._accumulate(*batch)
        return self._step(*batch, tf.constant(lr, tf.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._infer(inputs)

    def sum_of_squares(self, weight: Tensor) -> Tensor:
        return 2 * tf.nn.l2_loss(weight)

    def wait(self) -> None:
        if self.on_gpu:
            tf.test.experimental.sync_devices()

    def place_inputs(self, inputs: NDArray[Any]) -> Tensor:
        placed = self.place_labels(inputs)
        return self._scale_pixels(placed) if inputs.dtype == np.uint8 else placed

    def place_labels(self, labels: NDArray[Any]) -> Tensor:
        return tf.identity(labels)  # a constant alone would stay on the host

    def read(self, arrays: Sequence[Tensor]) -> NDArray[Any]:
        return np.array([each.numpy() for each in arrays], np.float32)

    def new_variable(self, value: NDArray[Any]) -> Tensor:
        return tf.Variable(value)

    def read_variable(self, key: str) -> NDArray[Any]:
        return np.asarray(self.variables[key].numpy())

    def write_variable(self, key: str, value: NDArray[Any]) -> None:
        self.variables[key].assign(value.astype(self.variables[key].dtype.as_numpy_dtype))

    def layer_outputs(self, inputs: Tensor) -> list[NDArray[Any]]:
        return [self.read([each])[0] for each in self._outputs(inputs)]

    @contextlib.contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            with tf.profiler.experimental.Profile(folder):
                yield
            shutil.copyfile(next(Path(folder).rglob("*.xplane.pb")), path)
