"""The matrix work of any module's forward or backward pass, counted as a layer graph's is."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

# The counter takes an operator for which it has no formula to be free. These are not.
_MATRIX_WORK = re.compile(r"mm|mv$|dot$|matmul|(^|_|tri)linear$|conv|attention|rnn|lstm|gru|cdist")
_NOT_MATRIX_WORK = re.compile(r"gamma|cumm|hamming|convert")
_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp")


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """From their shapes."""
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _attention_backward_flops(gradient: Any, *shapes: Any, **_: Any) -> int:
    """A fused kernel also works out the scores again, which is no part of the model."""
    return 2 * _attention_flops(*shapes)


def _convolution_backward_flops(gradient: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Each gradient costs a forward pass. PyTorch's own formula overlooks groups."""
    *_ignored, transposed, _padding, _groups, wanted = rest
    positions = x[0] * math.prod((x if transposed else gradient)[2:])
    return int(2 * positions * math.prod(weight) * sum(wanted[:2]))


def _formulas() -> dict[Any, Callable[..., int]]:
    aten = torch.ops.aten
    kernels = (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    return {
        aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        aten.convolution_backward: _convolution_backward_flops,
    } | {
        getattr(aten, f"_scaled_dot_product_{kernel}_backward"): _attention_backward_flops
        for kernel in kernels
    }


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def count_flops(work: Callable[[], object]) -> int:
    """Raises ValueError where the count would fall short."""
    counter = FlopCounterMode(display=False, custom_mapping=_formulas())
    operators, was_fused = _Operators(), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it makes a whole layer one operator
    try:
        with operators, counter:
            work()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    for operator in sorted(map(str, operators.called - counter.flop_registry.keys())):
        namespace, _, name = operator.partition(".")
        is_matrix_work = _MATRIX_WORK.search(name) and not _NOT_MATRIX_WORK.search(name)
        if is_matrix_work or namespace not in _OWN_NAMESPACES:
            raise ValueError(f"PyTorch has no formula for {operator}")
    return counter.get_total_flops()
