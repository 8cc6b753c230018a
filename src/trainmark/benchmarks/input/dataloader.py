"""PyTorch's DataLoader with torchvision's transforms, delivering bytes as ours does."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torchvision import transforms

from trainmark.core.errors import UsageError
from trainmark.data import Batch, Dataset, PipelineOptions
from trainmark.data.dataset import ArrayDataset, ImageDataset
from trainmark.data.images.convert import open_rgb


class Examples(torch_data.Dataset[Any]):
    def __init__(self, data: Dataset, options: PipelineOptions) -> None:
        self._data, size = data, options.image_size
        training = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
        evaluation = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
        self._transform = transforms.Compose(training if options.training else evaluation)

    def __len__(self) -> int:
        return self._data.size

    def __getitem__(self, index: int) -> Any:
        data = self._data
        if isinstance(data, ArrayDataset):
            return data.images[index].copy(), data.labels[index]
        assert isinstance(data, ImageDataset)
        try:
            image = open_rgb(data.read(index)[0])
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot use {data.name(index)}: {error}") from None
        return np.array(self._transform(image)), data.labels[index]


def load(data: Dataset, options: PipelineOptions, workers: int) -> Iterator[Batch]:
    loader = torch_data.DataLoader(
        Examples(data, options),
        options.batch_size,
        shuffle=options.training,
        drop_last=True,
        num_workers=workers,
        prefetch_factor=max(1, options.prefetch) if workers else None,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator().manual_seed(options.seed),
    )
    try:
        for _ in itertools.islice(itertools.count(), options.epochs if options.training else 1):
            for images, labels in loader:
                yield Batch(images.numpy(), labels.numpy())
    except UsageError as error:  # DataLoader puts its worker's traceback before our message
        raise UsageError(str(error).rpartition("UsageError: ")[2].strip()) from None
