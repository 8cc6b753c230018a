"""What a model function returns to state its batch or its loss."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class TorchModel:
    """A `torch.nn.Module` and what to train it on. What is left out is worked out, or refused."""

    module: Any
    inputs: Any = None  # one argument, a tuple of arguments or a dict of keywords; None for images
    targets: Any = None
    _: KW_ONLY
    loss: Callable[[Any, Any], Any] | None = None  # called with the output and the targets
    batch_size: int | None = None  # the samples in `inputs`, which are then never cut or repeated
