"""Loaders in plain Python, for data that is held in memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data import Batch, Dataset, PipelineOptions
from trainmark.data.dataset import ArrayDataset


def slices(data: Dataset, options: PipelineOptions, workers: None) -> Iterator[Batch]:
    """Shuffle the arrays once an epoch, then slice them."""
    for images, labels in _epochs(data, options):
        for start in range(0, len(labels), options.batch_size):
            rows = slice(start, start + options.batch_size)
            yield Batch(images[rows], labels[rows])


def rows(data: Dataset, options: PipelineOptions, workers: None) -> Iterator[Batch]:
    """Generate one row at a time, and stack them."""
    single = (row for epoch in _epochs(data, options) for row in zip(*epoch, strict=True))
    while taken := list(itertools.islice(single, options.batch_size)):
        yield Batch(*map(np.array, zip(*taken, strict=True)))


def _epochs(data: Dataset, options: PipelineOptions) -> Iterator[Batch]:
    if not isinstance(data, ArrayDataset):
        raise UsageError("This loader cannot decode images, so it needs MNIST or CIFAR-10.")
    if not options.training:
        yield Batch(data.images, data.labels)
        return
    rng = np.random.default_rng(options.seed)
    for _ in itertools.islice(itertools.count(), options.epochs):
        order = rng.permutation(data.size)
        yield Batch(data.images[order], data.labels[order])
