"""The layer kinds in PyTorch. Images are (batch, channels, height, width) in either layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from trainmark.models.graph import Layer
from trainmark.training.config import TrainConfig

Pair = tuple[int, int]
WeightGradient = Callable[[Tensor, Tensor, Tensor, Pair], Tensor]

_CHANNELS_LAST = torch.channels_last

# From this many weights on, a 1×1 convolution's gradient is faster as a matrix product.
# oneDNN's blocked layout would gain 4%, but rules these products out. NNPACK's Winograd is
# faster on large 3×3 layers, but its call is private and it rounds differently.
WIDE_POINTWISE = 256 * 512


def _channels_first(x: Tensor, weight: Tensor, output_grad: Tensor, padding: Pair) -> Tensor:
    found: Tensor = grad.conv2d_weight(  # type: ignore[no-untyped-call]
        x.contiguous(), weight.shape, output_grad.contiguous(), padding=padding
    )
    return found


def _over_the_batch(x: Tensor, weight: Tensor, output_grad: Tensor, padding: Pair) -> Tensor:
    """A forward convolution, in which the samples are the channels."""
    images, kernels = (
        each.transpose(0, 1).contiguous(memory_format=_CHANNELS_LAST) for each in (x, output_grad)
    )
    return torch.conv2d(images, kernels, padding=padding).transpose(0, 1)


def faster_weight_gradient(x: Tensor, weight: Tensor) -> WeightGradient | None:
    """For a convolution of stride 1 and one group. None where autograd's own is as good.

    With AVX2, oneDNN's channels-last weight gradient reaches 40% to 70% of the cores' peak, while
    its forward convolution reaches all of it. The choice depends on shapes alone, so that runs
    repeat to the bit.
    """
    (batch, inputs, _, width), (outputs, _, *kernel) = x.shape, weight.shape
    if kernel != [3, 3]:
        return None
    if width <= 14 and inputs * outputs > 256 * 256 and batch >= 8:
        return _over_the_batch
    if width >= 28 and width * inputs * outputs >= 2**19:
        return _channels_first
    return None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: Pair,
        weight_gradient: WeightGradient,
    ) -> Tensor:
        context.save_for_backward(x, weight)
        context.padding, context.weight_gradient = padding, weight_gradient
        return torch.conv2d(x, weight, bias, padding=padding)

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), padding = context.saved_tensors, context.padding
        for_x, _, for_bias, *_ = context.needs_input_grad
        return (
            grad.conv2d_input(x.shape, weight, output_grad, padding=padding) if for_x else None,  # type: ignore[no-untyped-call]
            context.weight_gradient(x, weight, output_grad, padding),
            output_grad.sum((0, 2, 3)) if for_bias else None,
            None,
            None,
        )


class Operators:
    def __init__(self, config: TrainConfig, training: bool, overwrites: bool = True) -> None:
        self.training = training
        # FSDP hangs its hooks on layers' outputs.
        self._overwrites = overwrites and not config.spec.shards
        chosen = (config.spec.preset, config.device, config.precision, config.layout)
        self._multiplies = training and chosen == ("tuned", "cpu", "fp32", "channels_last")
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        self._picks_gradients = self._multiplies and is_avx2 and not config.compile

    def _may_overwrite(self, layer: Layer) -> bool:
        return self._overwrites and layer.may_overwrite_input

    def input(self, layer: Layer, x: Tensor) -> Tensor:
        return x

    def conv(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        options = layer.options
        (top, bottom), (left, right) = options["padding"]
        pointwise = weight.shape[1:] == (x.shape[1], 1, 1) and not (top or left or bias is not None)
        if self._multiplies and pointwise and weight.numel() >= WIDE_POINTWISE:
            stride = options["stride"][0]
            pixels = x.permute(0, 2, 3, 1)[:, ::stride, ::stride]
            return functional.linear(pixels, weight.flatten(1)).permute(0, 3, 1, 2)
        if (top, left) != (bottom, right):
            x = functional.pad(x, (0, right - left, 0, bottom - top))
        if (
            self._picks_gradients
            and (options["stride"][0], options["groups"]) == (1, 1)
            and (faster := faster_weight_gradient(x, weight))
        ):
            found: Tensor = Convolution.apply(x, weight, bias, (top, left), faster)
            return found
        return torch.conv2d(x, weight, bias, options["stride"], (top, left), 1, options["groups"])

    def dense(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def batch_norm(
        self,
        layer: Layer,
        x: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None = None,
    ) -> Tensor:
        # The fast kernels need a scale.
        weight = torch.ones_like(bias) if weight is None else weight
        momentum, epsilon = 1 - layer.options["decay"], layer.options["epsilon"]
        return functional.batch_norm(
            x, mean, variance, weight, bias, self.training, momentum, epsilon
        )

    def layer_norm(self, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, layer.shape[-1:], weight, bias, layer.options["epsilon"])

    def rms_norm(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        size, epsilon = layer.options["size"], layer.options["epsilon"]
        groups = x.unflatten(-1, (-1, size))  # type: ignore[no-untyped-call]
        return functional.rms_norm(groups, (size,), weight.to(x.dtype), epsilon).flatten(-2)

    def lrn(self, layer: Layer, x: Tensor) -> Tensor:
        size = 2 * layer.options["radius"] + 1
        alpha, beta = layer.options["alpha"] * size, layer.options["beta"]
        return functional.local_response_norm(x, size, alpha, beta)

    def activation(self, layer: Layer, x: Tensor) -> Tensor:
        function = layer.options["function"]
        if function == "relu":
            return x.relu_() if self._may_overwrite(layer) else x.relu()
        if function == "relu6":
            # In place, autograd would copy the input first.
            return functional.relu6(x, inplace=self._may_overwrite(layer) and not self.training)
        if function == "silu":
            return functional.silu(x)
        if function == "tanh":
            return x.tanh()
        return functional.gelu(x, approximate="tanh" if function == "gelu_tanh" else "none")

    def dropout(self, layer: Layer, x: Tensor) -> Tensor:
        return functional.dropout(x, layer.options["rate"], self.training)

    def pool(self, layer: Layer, x: Tensor) -> Tensor:
        options = layer.options
        (top, bottom), (left, right) = options["padding"]
        window = (options["kernel"], options["stride"], (top, left))
        # Rounding up adds the one window that reaches into an odd pixel of padding.
        uneven = (top, left) != (bottom, right)
        if options["function"] == "max":
            return functional.max_pool2d(x, *window, ceil_mode=uneven)
        return functional.avg_pool2d(x, *window, ceil_mode=uneven, count_include_pad=False)

    def global_average(self, layer: Layer, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def flatten(self, layer: Layer, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).reshape(x.shape[0], *layer.shape)

    def shortcut(self, layer: Layer, x: Tensor) -> Tensor:
        stride, extra = layer.options["stride"], layer.options["extra"]
        return functional.pad(x[:, :, ::stride, ::stride], (0, 0, 0, 0, extra, extra))

    def add(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y) if self._may_overwrite(layer) and x.dtype == y.dtype else x + y

    def multiply(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def concat(self, layer: Layer, *xs: Tensor) -> Tensor:
        return torch.cat(xs, 1 if len(layer.shape) == 3 else -1)

    def embedding(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(x, weight)

    def positions(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return x + weight[: layer.shape[0]]

    def class_token(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([weight.to(x.dtype).expand(x.shape[0], 1, -1), x], 1)

    def first_token(self, layer: Layer, x: Tensor) -> Tensor:
        return x[:, 0]

    def attention(self, layer: Layer, x: Tensor) -> Tensor:
        heads: Any = x.unflatten(2, (3, layer.options["heads"], -1)).unbind(2)  # type: ignore[no-untyped-call]
        query, key, value = (each.transpose(1, 2) for each in heads)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=layer.options["causal"]
        )
        return mixed.transpose(1, 2).flatten(2)

    def grouped_attention(self, layer: Layer, *inputs: Tensor) -> Tensor:
        """Under tensor parallelism it gets only some of the heads."""
        size = layer.options["head_size"]
        query, key, value = (x.unflatten(2, (-1, size)).transpose(1, 2) for x in inputs)  # type: ignore[no-untyped-call]
        if query.is_cuda and query.dtype == torch.float32:  # no fused fp32 kernel takes groups
            repeats = query.shape[1] // key.shape[1]
            key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)
