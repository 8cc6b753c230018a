"""What a pipeline is asked to deliver."""

from dataclasses import dataclass
from pathlib import Path

from trainmark.core.errors import UsageError, unknown_name

RESIZE_METHODS = ("nearest", "bilinear", "bicubic", "area")

_MINIMA = {
    "batch_size": 1,
    "image_size": 1,
    "seed": 0,
    "rank": 0,
    "ranks": 1,
    "threads": 1,
    "prefetch": 0,
    "start": 0,
    "epochs": 1,
}


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    batch_size: int  # for each rank
    image_size: int
    training: bool
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    threads: int = 1
    prefetch: int = 2
    distortions: bool = False
    resize: str = "bilinear"
    skip_bad: bool = False
    cache: Path | None = None  # the folder that holds cache files
    cold: bool = False
    start: int = 0  # batches already consumed
    epochs: int | None = None  # training only; None is endless

    def __post_init__(self) -> None:
        for name, least in _MINIMA.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise UsageError(f"{name} must be at least {least}, not {value}.")
        if self.rank >= self.ranks:
            raise UsageError(f"rank must be below ranks ({self.ranks}), not {self.rank}.")
        if self.resize not in RESIZE_METHODS:
            raise unknown_name("resize method", self.resize, RESIZE_METHODS)
        if self.epochs is not None and not self.training:
            raise UsageError("epochs is for training only: evaluation is always one pass.")
