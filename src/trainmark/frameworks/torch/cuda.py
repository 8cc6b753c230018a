"""Timing and copying on a CUDA device without making the host wait."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class EventClock:
    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []
        self._spare: list[torch.cuda.Event] = []

    def mark(self) -> None:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        self._marks.append(event)

    def intervals(self) -> list[float]:
        intervals = [before.elapsed_time(after) / 1000 for before, after in pairwise(self._marks)]
        self._spare += self._marks
        self._marks = []
        return intervals


class Uploader:
    """Copies on a stream of its own, beside the steps that are already queued."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def allocate(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True).numpy()

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        # The tensor itself, so that the allocator holds its memory until the copy ends.
        owner: Any = array.base
        if not (isinstance(owner, torch.Tensor) and owner.shape == array.shape):
            owner = torch.from_numpy(array).pin_memory()
        with torch.cuda.stream(self._stream):
            tensor: torch.Tensor = owner.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._stream)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor
