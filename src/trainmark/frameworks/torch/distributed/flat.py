"""Named tensors as views of one flat fp32 buffer, which travels in one message."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Flat:
    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        device: torch.device | str = "cpu",
        pinned: bool = False,
    ) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.buffer = torch.zeros(sum(sizes), device=device, pin_memory=pinned)
        self.parts = list(self.buffer.split_with_sizes(sizes))
        self.views = {
            name: part.view(tuple(shape))
            for (name, shape), part in zip(shapes.items(), self.parts, strict=False)
        }

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """A tensor that is absent, as an unused weight's gradient is, counts as zero."""
        for name, view in self.views.items():
            if name in tensors:
                view.copy_(tensors[name].detach())
            else:
                view.zero_()

    def pour(self, tensors: Mapping[str, Tensor]) -> None:
        for name, view in self.views.items():
            tensors[name].detach().copy_(view)
