"""Making a user's module compute in the run's precision, and seeing whether it does."""

import collections
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainmark.frameworks.torch.trainer import HALF_TYPES
from trainmark.training.config import TrainConfig

_NAMES = {torch.float64: "fp64", torch.float32: "fp32"} | {v: k for k, v in HALF_TYPES.items()}
_GEMMS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"),
    *(f"conv{form}{axes}d" for form in ("", "_transpose") for axes in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}


def to_fp32(tensor: Tensor, config: TrainConfig) -> Tensor:
    """In fp32, if it is in a floating type other than the run's own."""
    stays = tensor.dtype not in _NAMES or _NAMES[tensor.dtype] == config.precision
    return tensor if stays else tensor.float()


def convert_weights(module: nn.Module, config: TrainConfig) -> list[str]:
    """To fp32, but for untrained ones in the run's 16-bit type. Gives the types that they had."""
    # The user's file may have changed these. On a GPU, the trainer sets the second.
    torch.set_default_dtype(torch.float32)
    if config.device == "cpu":
        torch.set_float32_matmul_precision("highest")
    found = set()
    for layer in module.modules():
        weights = list(layer.parameters(recurse=False))
        is_trained = config.spec.trains and any(each.requires_grad for each in weights)
        for each in (*weights, *layer.buffers(recurse=False)):
            name = _NAMES.get(each.dtype, "fp32")
            if name != "fp32" and (is_trained or name != config.precision):
                each.data = each.data.float()
                found.add(name)
    return sorted(found)


class GemmTypes(TorchFunctionMode):
    """Notes the types of the matrix products inside. A dispatch mode would load the compiler."""

    def __init__(self) -> None:
        super().__init__()
        self._elements: collections.Counter[str] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _GEMMS:
            product = result[0] if isinstance(result, tuple) else result
            if isinstance(product, Tensor) and product.dtype in _NAMES and not product.is_nested:
                self._elements[_NAMES[product.dtype]] += product.numel()
        return result

    def precision(self, intended: str | None) -> str | None:
        """Mixed precision leaves a few products in fp32, but fp32 has none in 16 bits."""
        used = [name for name, _ in self._elements.most_common()]
        if intended not in HALF_TYPES:
            used = [name for name in used if name in HALF_TYPES] or used
        is_as_intended = not used or (used[0], intended) == ("fp32", "tf32")
        return intended if is_as_intended else used[0]
