"""The layer kinds in JAX, with channels last."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainmark.models.graph import Layer
from trainmark.models.weights import rope_angles
from trainmark.training.config import TrainConfig

Array = Any

DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}


class Operators:
    """For one pass, whose new running statistics it collects."""

    skipped_head: Layer | None = None  # a language model's, which its loss applies

    def __init__(self, config: TrainConfig, training: bool, key: Array = None) -> None:
        self.statistics: dict[str, Array] = {}
        self.config, self._training, self._key = config, training, key
        self._tuned_for_cpu = config.spec.preset == "tuned" and config.device == "cpu"
        self._dtype = DTYPES.get(config.precision or "", jnp.float32)
        self._rotations: dict[str, tuple[Array, Array]] = {}  # one constant serves every block

    def input(self, layer: Layer, x: Array) -> Array:
        return x if layer.options["tokens"] else x.astype(self._dtype)

    def conv(self, layer: Layer, x: Array, weight: Array, bias: Array = None) -> Array:
        options, weight = layer.options, weight.astype(x.dtype)
        pointwise = weight.shape[:3] == (1, 1, x.shape[-1]) and not np.any(options["padding"])
        if pointwise and self._tuned_for_cpu:  # the same sums, but XLA's matrix product is faster
            rows = _every(x, options["stride"][0]).reshape(-1, x.shape[-1])
            y = (rows @ weight[0, 0]).reshape(-1, *layer.shape)
        else:
            y = lax.conv_general_dilated(
                x,
                weight,
                options["stride"],
                [tuple(pair) for pair in options["padding"]],
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=options["groups"],
            )
        return y if bias is None else y + bias.astype(y.dtype)

    def dense(self, layer: Layer, x: Array, weight: Array, bias: Array = None) -> Array:
        if layer is self.skipped_head:
            return x
        return linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(-1, *layer.shape)

    def batch_norm(
        self, layer: Layer, x: Array, bias: Array, mean: Array, variance: Array, weight: Array = 1
    ) -> Array:
        wide = x.astype(jnp.float32)
        if self._training:
            rows, decay = wide.reshape(-1, x.shape[-1]), layer.options["decay"]
            batch_mean, batch_variance = rows.mean(0), rows.var(0)
            unbiased = batch_variance * (len(rows) / (len(rows) - 1))
            self.statistics[layer.weights["mean"]] = decay * mean + (1 - decay) * batch_mean
            self.statistics[layer.weights["variance"]] = decay * variance + (1 - decay) * unbiased
            mean, variance = batch_mean, batch_variance
        scale = weight * lax.rsqrt(variance + layer.options["epsilon"])
        return ((wide - mean) * scale + bias).astype(x.dtype)

    def layer_norm(self, layer: Layer, x: Array, weight: Array, bias: Array) -> Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        scale = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + layer.options["epsilon"])
        return (centred * scale * weight + bias).astype(x.dtype)

    def rms_norm(self, layer: Layer, x: Array, weight: Array) -> Array:
        wide = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, layer.options["size"])
        scale = lax.rsqrt((wide * wide).mean(-1, keepdims=True) + layer.options["epsilon"])
        return (wide * scale * weight).astype(x.dtype).reshape(x.shape)

    def lrn(self, layer: Layer, x: Array) -> Array:
        radius, wide = layer.options["radius"], x.astype(jnp.float32)
        window, padding = (1, 1, 1, 2 * radius + 1), [(0, 0)] * 3 + [(radius, radius)]
        squares = lax.reduce_window(wide * wide, 0.0, lax.add, window, (1, 1, 1, 1), padding)
        return (wide * (1 + layer.options["alpha"] * squares) ** -layer.options["beta"]).astype(
            x.dtype
        )

    def activation(self, layer: Layer, x: Array) -> Array:
        function = layer.options["function"]
        if function in ("relu", "relu6", "tanh", "silu"):
            return getattr(jax.nn, function)(x)
        return jax.nn.gelu(x, approximate=function == "gelu_tanh")

    def dropout(self, layer: Layer, x: Array) -> Array:
        keep = 1 - layer.options["rate"]
        if not self._training or keep == 1:
            return x
        self._key, key = jax.random.split(self._key)
        return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep, 0)

    def pool(self, layer: Layer, x: Array) -> Array:
        options = layer.options
        padding = [(0, 0), *map(tuple, options["padding"]), (0, 0)]
        window = (1, *options["kernel"], 1), (1, *options["stride"], 1), padding
        if options["function"] == "max":
            return lax.reduce_window(x, -jnp.inf, lax.max, *window)
        counts = lax.reduce_window(jnp.ones((1, *x.shape[1:3], 1), x.dtype), 0.0, lax.add, *window)
        return lax.reduce_window(x, 0.0, lax.add, *window) / counts

    def global_average(self, layer: Layer, x: Array) -> Array:
        return x.mean((1, 2))

    def flatten(self, layer: Layer, x: Array) -> Array:
        return x.reshape(-1, *layer.shape)

    def shortcut(self, layer: Layer, x: Array) -> Array:
        stride, extra = layer.options["stride"], layer.options["extra"]
        return jnp.pad(_every(x, stride), [(0, 0)] * 3 + [(extra, extra)])

    def add(self, layer: Layer, x: Array, y: Array) -> Array:
        return x + y

    def multiply(self, layer: Layer, x: Array, y: Array) -> Array:
        return x * y

    def concat(self, layer: Layer, *xs: Array) -> Array:
        return jnp.concatenate(xs, -1)

    def embedding(self, layer: Layer, x: Array, weight: Array) -> Array:
        return weight[x].astype(self._dtype)

    def positions(self, layer: Layer, x: Array, weight: Array) -> Array:
        return x + weight[: layer.shape[0]].astype(x.dtype)

    def class_token(self, layer: Layer, x: Array, weight: Array) -> Array:
        token = jnp.broadcast_to(weight.astype(x.dtype), (len(x), 1, x.shape[-1]))
        return jnp.concatenate([token, x], 1)

    def first_token(self, layer: Layer, x: Array) -> Array:
        return x[:, 0]

    def attention(self, layer: Layer, x: Array) -> Array:
        heads = x.reshape(*x.shape[:2], 3, layer.options["heads"], -1)
        query, key, value = (heads[:, :, index] for index in range(3))
        return self._attend(query, key, value, layer.options["causal"]).reshape(-1, *layer.shape)

    def rope(self, layer: Layer, x: Array) -> Array:
        if (key := repr((layer.shape[0], layer.options))) not in self._rotations:
            angles = rope_angles(layer)[:, None]
            self._rotations[key] = np.float32(np.cos(angles)), np.float32(np.sin(angles))
        cos, sin = self._rotations[key]
        a, b = jnp.split(_heads(layer, x).astype(jnp.float32), 2, -1)
        rotated = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        return rotated.astype(x.dtype).reshape(x.shape)

    def grouped_attention(self, layer: Layer, *inputs: Array) -> Array:
        query, key, value = (_heads(layer, x) for x in inputs)
        return self._attend(query, key, value, causal=True).reshape(-1, *layer.shape)

    def _attend(self, query: Array, key: Array, value: Array, causal: bool) -> Array:
        # cuDNN's fused kernel takes 16-bit heads of these widths, from Ampere on.
        fits = query.shape[-1] % 8 == 0 and query.shape[-1] <= 128 and self._dtype != jnp.float32
        capability = getattr(jax.devices()[0], "compute_capability", "0")
        fused = (
            self.config.device == "gpu"
            and fits
            and capability[0].isdigit()
            and float(capability) >= 8
        )
        # On a CPU, XLA refuses to sum fp16 products in fp32 unless they are widened first.
        widens = self.config.device == "cpu" and self._dtype == jnp.float16
        inputs = (x.astype(jnp.float32) if widens else x for x in (query, key, value))
        mixed = jax.nn.dot_product_attention(
            *inputs, is_causal=causal, implementation="cudnn" if fused else "xla"
        )
        return mixed.astype(query.dtype)


def linear(rows: Array, weight: Array, bias: Array = None) -> Array:
    y = jnp.inner(rows, weight.astype(rows.dtype))
    return y if bias is None else y + bias.astype(y.dtype)


def _heads(layer: Layer, x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1, layer.options["head_size"])


def _every(x: Array, stride: int) -> Array:
    return lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
