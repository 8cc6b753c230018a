"""The data sets, with the original's class counts: one more than there are classes."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset
from trainmark.models.registry import DATASETS

_VALIDATION_EXAMPLES = {"imagenet": 50_000, "cifar10": 10_000}
MAX_ARRAY_ELEMENTS = 10**7


class Dataset:
    def __init__(self, name: str, data_dir: str | None = None) -> None:
        if name not in _VALIDATION_EXAMPLES:
            raise UsageError(f"The data set {name!r} is not supported: only imagenet and cifar10.")
        self.name, self.data_dir, self.num_classes = name, data_dir, DATASETS[name].classes + 1

    def use_synthetic_gpu_inputs(self) -> bool:
        return not self.data_dir

    def num_examples_per_epoch(self, subset: str = "train") -> int:
        if self.data_dir:
            return _open(self.data_dir, subset)[1]
        count = (
            DATASETS[self.name].per_epoch if subset == "train" else _VALIDATION_EXAMPLES[self.name]
        )
        return count or 0


class ArrayDataset:
    """A few uint8 images, read in order. Each worker starts an equal share further on."""

    def __init__(
        self,
        images: Any,
        labels: Any,
        num_classes: int,
        pixel_mean: float = 127.5,
        pixel_std: float = 127.5,
    ) -> None:
        self.name, self.num_classes = "array", num_classes
        self.images, self.labels = np.asarray(images, np.uint8), np.asarray(labels, np.int64)
        self.pixel_mean, self.pixel_std = pixel_mean, pixel_std
        if self.images.ndim != 4 or not 0 < self.images.size <= MAX_ARRAY_ELEMENTS:
            raise UsageError(f"Images have four axes, and at most {MAX_ARRAY_ELEMENTS:,} values.")
        if (
            self.labels.shape != self.images.shape[:1]
            or not np.isin(self.labels, range(num_classes)).all()
        ):
            raise UsageError(f"Each image needs one label, from 0 to {num_classes - 1}.")

    def use_synthetic_gpu_inputs(self) -> bool:
        return False

    def num_examples_per_epoch(self, subset: str = "train") -> int:
        return len(self.labels)

    def options(self, batch: int, workers: int) -> dict[str, Any]:
        batches, left_over = divmod(len(self.labels), batch)
        if left_over:
            raise UsageError(
                f"{len(self.labels)} images are no whole number of batches of {batch}."
            )
        order = np.arange(len(self.labels)).reshape(batches, batch)
        rows = np.hstack(
            [np.roll(order, -(batches * w // workers), 0) for w in range(workers)]
        ).ravel()
        examples = [self.images[rows].tolist(), self.labels[rows].tolist()]
        return {"examples": examples, "pixel_mean": self.pixel_mean, "pixel_std": self.pixel_std}


def create_dataset(data_dir: str | None, data_name: str | None, subset: str = "train") -> Dataset:
    if data_dir and not data_name:
        data_name = "cifar10" if _open(data_dir, subset)[0] == "cifar10" else "imagenet"
    return Dataset(data_name or "imagenet", data_dir)


def _open(data_dir: str, subset: str) -> tuple[str, int]:
    path = Path(data_dir).expanduser().absolute()
    return _count(path, subset, path.stat().st_mtime_ns if path.exists() else 0)


@functools.cache
def _count(path: Path, subset: str, changed: int) -> tuple[str, int]:
    data = open_dataset(path, subset)
    return data.format, data.size
