"""The layer kinds in TensorFlow, with channels last."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainmark.models.graph import Layer
from trainmark.models.kinds import same_padding
from trainmark.training.config import TrainConfig

Tensor = Any

DTYPES = {"bf16": tf.bfloat16, "fp16": tf.float16}


class Operators:
    """For one pass, whose new running statistics it collects."""

    def __init__(self, config: TrainConfig, training: bool, seed: Tensor = None) -> None:
        self.statistics: dict[str, Tensor] = {}
        self._training, self._seed = training, seed
        self._dtype = DTYPES.get(config.precision or "", tf.float32)

    def input(self, layer: Layer, x: Tensor) -> Tensor:
        return x if layer.options["tokens"] else tf.cast(x, self._dtype)

    def conv(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        options, weight = layer.options, tf.cast(weight, x.dtype)
        groups, strides, padding = options["groups"], [1, *options["stride"], 1], _padding(layer)
        if groups == 1:
            y = tf.nn.conv2d(x, weight, strides, padding)
        elif groups == x.shape[-1]:
            weight = tf.reshape(weight, [*options["kernel"], groups, -1])
            y = tf.nn.depthwise_conv2d(x, weight, strides, padding)
        else:  # a CPU has no gradient for grouped convolutions
            parts = zip(tf.split(x, groups, 3), tf.split(weight, groups, 3), strict=True)
            y = tf.concat([tf.nn.conv2d(*part, strides, padding) for part in parts], 3)
        return _with_bias(y, bias)

    def dense(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        rows = tf.reshape(x, [-1, x.shape[-1]]) if len(x.shape) > 2 else x
        y = _with_bias(tf.matmul(rows, tf.cast(weight, x.dtype), transpose_b=True), bias)
        return tf.reshape(y, [-1, *layer.shape]) if len(x.shape) > 2 else y

    def batch_norm(
        self,
        layer: Layer,
        x: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor = None,
    ) -> Tensor:
        is_vector = len(x.shape) == 2
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x[:, None, None, :] if is_vector else x,
            tf.ones(bias.shape) if weight is None else weight,
            bias,
            mean,
            variance,
            layer.options["epsilon"],
            is_training=self._training,
            exponential_avg_factor=1 - layer.options["decay"],
        )
        self.statistics |= {layer.weights["mean"]: mean, layer.weights["variance"]: variance}
        return y[:, 0, 0, :] if is_vector else y

    def layer_norm(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        wide = tf.cast(x, tf.float32)
        centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        scale = tf.math.rsqrt(variance + layer.options["epsilon"])
        return tf.cast(centred * scale * weight + bias, x.dtype)

    def lrn(self, layer: Layer, x: Tensor) -> Tensor:
        radius, alpha, beta = (layer.options[name] for name in ("radius", "alpha", "beta"))
        return tf.cast(tf.nn.lrn(tf.cast(x, tf.float32), radius, 1.0, alpha, beta), x.dtype)

    def activation(self, layer: Layer, x: Tensor) -> Tensor:
        function = layer.options["function"]
        if function in ("relu", "relu6", "tanh", "silu"):
            return getattr(tf.nn, function)(x)
        return tf.nn.gelu(x, approximate=function == "gelu_tanh")

    def dropout(self, layer: Layer, x: Tensor) -> Tensor:
        if not (self._training and layer.options["rate"]):
            return x
        self._seed = self._seed + [1, 0]  # noqa: RUF005
        return tf.nn.experimental.stateless_dropout(x, layer.options["rate"], self._seed)

    def pool(self, layer: Layer, x: Tensor) -> Tensor:
        options, padding = layer.options, _padding(layer)
        if options["function"] == "average":
            return tf.nn.avg_pool2d(x, options["kernel"], options["stride"], padding)
        if not isinstance(padding, str):  # oneDNN's pooling takes no explicit padding
            x, padding = tf.pad(x, padding, constant_values=x.dtype.min), "VALID"
        return tf.nn.max_pool2d(x, options["kernel"], options["stride"], padding)

    def global_average(self, layer: Layer, x: Tensor) -> Tensor:
        return tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), [1, 2]), x.dtype)

    def flatten(self, layer: Layer, x: Tensor) -> Tensor:
        return tf.reshape(x, [-1, *layer.shape])

    def shortcut(self, layer: Layer, x: Tensor) -> Tensor:
        stride, extra = layer.options["stride"], layer.options["extra"]
        return tf.pad(x[:, ::stride, ::stride], [[0, 0]] * 3 + [[extra, extra]])

    def add(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def concat(self, layer: Layer, *xs: Tensor) -> Tensor:
        return tf.concat(xs, -1)

    def embedding(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return tf.cast(tf.gather(weight, x), self._dtype)

    def positions(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return x + tf.cast(weight[: layer.shape[0]], x.dtype)

    def class_token(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        token = tf.broadcast_to(tf.cast(weight, x.dtype), [x.shape[0], 1, x.shape[-1]])
        return tf.concat([token, x], 1)

    def first_token(self, layer: Layer, x: Tensor) -> Tensor:
        return x[:, 0]

    def attention(self, layer: Layer, x: Tensor) -> Tensor:
        """TensorFlow has no fused attention operator; XLA may fuse this."""
        (length, width), heads = layer.shape, layer.options["heads"]
        split = tf.transpose(tf.reshape(x, [-1, length, 3, heads, width // heads]), [2, 0, 3, 1, 4])
        query, key, value = tf.unstack(split)
        scores = tf.matmul(query * (width // heads) ** -0.5, key, transpose_b=True)
        scores = tf.cast(scores, tf.float32)
        if layer.options["causal"]:
            scores += np.triu(np.full((length, length), -1e9, np.float32), 1)
        mixed = tf.matmul(tf.cast(tf.nn.softmax(scores), x.dtype), value)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, length, width])


def _with_bias(y: Tensor, bias: Tensor) -> Tensor:
    return y if bias is None else tf.nn.bias_add(y, tf.cast(bias, y.dtype))


def _padding(layer: Layer) -> str | list[list[int]]:
    """By name where TensorFlow has one for it, since more of its kernels take those."""
    options = layer.options
    same = same_padding(layer.input_shapes[0], options["kernel"], options["stride"][0])
    if not np.any(options["padding"]):
        return "VALID"
    return "SAME" if options["padding"] == same else [[0, 0], *options["padding"], [0, 0]]
