"""A convolution whose weight gradient is asked of oneDNN in the form that it computes fastest.

With AVX2, its channels-last weight gradient reaches 40% to 70% of the cores' peak, while its
forward convolution reaches all of it. The choice depends on shapes alone, so that runs repeat to
the bit.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import grad

Pair = tuple[int, int]
WeightGradient = Callable[[Tensor, Tensor, Tensor, Pair], Tensor]

_CHANNELS_LAST = torch.channels_last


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
    """For a convolution of stride 1 and one group. None where autograd's own is as good."""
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
