"""The original's `cnn` builder, which here records a layer graph."""

import math
from collections.abc import Sequence
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.models import Node, concat

MEAN_OUTPUT = "mean_output"


class Shape(tuple[int, ...]):
    def as_list(self) -> list[int]:
        return list(self)


class Tensor:
    """A layer's output, whose shape reads as the original's would."""

    def __init__(self, node: Node, batch: int, data_format: str) -> None:
        self.node, self._batch, self._data_format = node, batch, data_format
        sides = node.shape
        first = len(sides) == 3 and data_format == "NCHW"
        self.shape = Shape((batch, sides[2], *sides[:2]) if first else (batch, *sides))

    def get_shape(self) -> Shape:
        return self.shape

    def then(self, node: Node) -> "Tensor":
        return Tensor(node, self._batch, self._data_format)

    def __add__(self, other: "Tensor") -> "Tensor":
        return self.then(self.node + other.node)

    def relu(self) -> "Tensor":
        return self.then(self.node.relu())

    def mean(self) -> str:
        return MEAN_OUTPUT


class ConvNetBuilder:
    """`num_channels_in` is accepted and needs no use: a layer knows its input's shape."""

    def __init__(self, top_layer: Tensor, phase_train: bool) -> None:
        self.top_layer, self.phase_train = top_layer, phase_train
        self.top_size = top_layer.node.channels
        self.use_batch_norm = False
        self.batch_norm_config: dict[str, Any] = {}

    def _source(self, input_layer: Tensor | None) -> Node:
        return (input_layer or self.top_layer).node

    def _push(self, node: Node, activation: str | None = None) -> Tensor:
        node = node if activation in (None, "linear") else node.activation(str(activation))
        self.top_layer, self.top_size = self.top_layer.then(node), node.channels
        return self.top_layer

    def conv(
        self,
        num_out_channels: int,
        k_height: int,
        k_width: int,
        d_height: int = 1,
        d_width: int = 1,
        mode: str = "SAME",
        input_layer: Tensor | None = None,
        num_channels_in: int | None = None,
        use_batch_norm: bool | None = None,
        stddev: float | None = None,
        activation: str | None = "relu",
        bias: float | None = 0.0,
        kernel_initializer: Any = None,
    ) -> Tensor:
        x, stride = self._source(input_layer), _square(d_height, d_width, "strides")
        normalised = self.use_batch_norm if use_batch_norm is None else use_batch_norm
        padding: Any = "same" if mode == "SAME_RESNET" else mode.lower()
        if mode == "SAME_RESNET" and stride > 1:
            padding = (_square(k_height, k_width, "SAME_RESNET kernels") - 1) // 2
        start = _start(kernel_initializer) if kernel_initializer is not None else {}
        start = {
            "std": stddev or (k_height * k_width * x.channels) ** -0.5,
            "first_bias": bias or 0,
        } | start
        x = x.conv(
            num_out_channels,
            (k_height, k_width),
            stride,
            padding,
            groups=1,
            bias=bias is not None and not normalised,
            **start,
        )
        if normalised:
            x = self.batch_norm(self._push(x), **self.batch_norm_config).node
        return self._push(x, activation)

    def mpool(
        self,
        k_height: int,
        k_width: int,
        d_height: int = 2,
        d_width: int = 2,
        mode: str = "VALID",
        input_layer: Tensor | None = None,
        num_channels_in: int | None = None,
        method: str = "max_pool",
    ) -> Tensor:
        kernel, stride = _square(k_height, k_width, "pools"), _square(d_height, d_width, "strides")
        return self._push(getattr(self._source(input_layer), method)(kernel, stride, mode.lower()))

    def apool(self, *arguments: Any, **keywords: Any) -> Tensor:
        keywords["method"] = "average_pool"
        return self.mpool(*arguments, **keywords)

    def affine(
        self,
        num_out_channels: int,
        input_layer: Tensor | None = None,
        num_channels_in: int | None = None,
        bias: float = 0.0,
        stddev: float | None = None,
        activation: str | None = "relu",
    ) -> Tensor:
        x = self._source(input_layer)
        std = stddev or math.sqrt((2 if activation == "relu" else 1) / x.channels)
        return self._push(x.dense(num_out_channels, std=std, first_bias=bias), activation)

    def reshape(self, shape: Sequence[int], input_layer: Tensor | None = None) -> Tensor:
        x = self._source(input_layer)
        if len(shape) != 2 or shape[1] not in (-1, math.prod(x.shape)):
            raise UsageError(
                f"reshape can only flatten: to [-1, {math.prod(x.shape)}], not {shape}."
            )
        return self._push(x.flatten() if len(x.shape) == 3 else x)

    def dropout(self, keep_prob: float = 0.5, input_layer: Tensor | None = None) -> Tensor:
        return self._push(self._source(input_layer).dropout(1 - keep_prob))

    def batch_norm(
        self,
        input_layer: Tensor | None = None,
        decay: float = 0.999,
        scale: bool = False,
        epsilon: float = 0.001,
    ) -> Tensor:
        x = self._source(input_layer)
        return self._push(x.batch_norm(epsilon=epsilon, decay=decay, scale=1.0 if scale else None))

    def spatial_mean(self, keep_dims: bool = False) -> Tensor:
        x = self.top_layer.node
        return self._push(
            x.average_pool(_square(x.shape[0], x.shape[1], "images"), 1)
            if keep_dims
            else x.global_average()
        )

    def lrn(self, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
        if bias != 1:
            raise UsageError("lrn supports only a bias of 1.")
        return self._push(self.top_layer.node.lrn(depth_radius, alpha, beta))

    def inception_module(
        self,
        name: str,
        cols: Sequence[Any],
        input_layer: Tensor | None = None,
        in_size: int | None = None,
    ) -> Tensor:
        source = input_layer or self.top_layer
        columns: list[list[Tensor]] = []
        for column in cols:
            self.top_layer, made = source, list[Tensor]()
            for kind, *arguments in column:
                if kind == "share":
                    self.top_layer = columns[-1][len(made)]
                elif kind in ("conv", "mpool", "apool"):
                    getattr(self, kind)(*arguments)
                else:
                    raise UsageError(f"{name} has a layer of the unknown kind {kind!r}.")
                made.append(self.top_layer)
            columns.append(made)
        return self._push(concat(*(column[-1].node for column in columns)))


def _square(height: int, width: int, what: str) -> int:
    if height != width:
        raise UsageError(f"Only square {what} are supported, not {height} by {width}.")
    return height


def _start(initializer: Any) -> dict[str, Any]:
    """From a number, or from TensorFlow's constant and normal initializers."""
    constant = getattr(initializer, "value", initializer)
    if isinstance(constant, int | float):
        return {"mean": constant, "std": 0}
    if hasattr(initializer, "stddev"):
        return {"mean": getattr(initializer, "mean", 0), "std": initializer.stddev}
    raise UsageError("kernel_initializer must be a number, or a constant or normal initializer.")
