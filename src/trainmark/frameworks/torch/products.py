"""fp32 matrix products on a CPU, through the faster of PyTorch's two libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainmark.machine.limits import cpu_model
from trainmark.training.config import TrainConfig

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # x @ weight.T + bias

library_product: Product = functional.linear


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator that torch.compile emits. It has no gradient."""
    if bias is None and not x.is_contiguous() and x.numel() > 4 * weight.numel():
        return onednn_product(weight, x, None).t()  # it would copy `x`, but never a weight
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.clone()  # a slice would take the reference kernel, at a 100th of the speed
    found: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return found


def choose_product(config: TrainConfig) -> Product:
    """MKL leaves AVX-512 unused on AMD's CPUs, where oneDNN is twice as fast."""
    chosen = config.spec.preset, config.device, config.precision, config.spec.tensor_parallel
    applies = chosen == ("tuned", "cpu", "fp32", 1) and not (config.compile or config.is_traced)
    is_faster = torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in (cpu_model() or "")
    is_built_in = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return onednn_product if applies and is_faster and is_built_in else library_product


def use_in_linear_layers(module: nn.Module, product: Product) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_linear, layer, product)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, product: Product, x: Tensor) -> Tensor:
    rows: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias, product)
    return rows.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Any, product: Product) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.product = product
        return product(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), product = context.saved_tensors, context.product
        for_x, for_weight, for_bias, _ = context.needs_input_grad
        return (
            product(gradient, weight.t(), None) if for_x else None,
            product(gradient.t(), x.t(), None) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )
