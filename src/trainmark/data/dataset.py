"""What a format gives the pipeline: labels, and either small arrays or encoded images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError

Pixels = NDArray[np.uint8]
Integers = NDArray[np.int64]

MAX_ENCODED_BYTES = 256 * 2**20


class BadExampleError(UsageError):
    """An example that cannot be used, which `--skip-bad` may pass over."""

    def __init__(self, name: str, reason: object) -> None:
        super().__init__(f"Cannot use {name}: {reason}. Replace it, or pass --skip-bad.")


@dataclass(kw_only=True, eq=False, repr=False)
class Dataset:
    """One split of a data set."""

    path: Path
    format: str
    split: str
    labels: Integers  # from 0
    classes: int
    label_offset: int
    classes_found: int  # in all splits, whatever `classes` was set to
    class_names: list[str] | None = None
    file_bytes: int  # the size of this split's files
    notes: list[str] = field(default_factory=list)  # on what was left out
    channels: int = 3
    image_size: int | None = None
    skipped: int = 0  # bad shards and records that were left out when it was opened

    @property
    def size(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"<{self.format} {self.split} of {self.path}: {self.size} examples>"


@dataclass(kw_only=True, eq=False, repr=False)
class ArrayDataset(Dataset):
    """Small images of one size, all in memory."""

    images: Pixels  # N,H,W,C
    mirrorable: bool  # a mirrored digit is no longer that digit


@dataclass(kw_only=True, eq=False, repr=False)
class ImageDataset(Dataset, ABC):
    """Encoded images of any size, read from storage one at a time by any thread."""

    @abstractmethod
    def read(self, index: int) -> tuple[bytes, int]:
        """An encoded image and the bytes read to get it. Raises OSError or ValueError."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Where a user finds this example."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Every file that `read` touches, in a fixed order."""
