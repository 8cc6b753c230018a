"""Batches of tokens and their successors, copied from memory-mapped files."""

from collections.abc import Iterator

import numpy as np

from trainmark.data.batches import BatchSampler, PipelineOptions
from trainmark.data.pipeline import Batch, PipelineStats
from trainmark.data.storage import bytes_from_storage
from trainmark.data.text.corpus import TextDataset


class TextPipeline(Iterator[Batch]):
    """In the order that `Pipeline` has. A last, shorter sequence is filled up with `padding`."""

    def __init__(self, dataset: TextDataset, options: PipelineOptions, padding: int) -> None:
        self._dataset, self._options, self._padding = dataset, options, padding
        self._tokens, self._sampler = dataset.load(), BatchSampler(dataset.size, options)
        self._upcoming = self._sampler.batches()
        self._examples = self._batches = 0
        self._storage_before = bytes_from_storage()

    def __enter__(self) -> "TextPipeline":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __next__(self) -> Batch:
        span, length = self._dataset.span, self._dataset.sequence_length
        examples = self._sampler.examples(next(self._upcoming)).tolist()
        rows = np.full((len(examples), length + 1), self._padding, np.int64)
        for row, example in zip(rows, examples, strict=True):
            own = span[example * length :][: length + 1]
            self._tokens.read(own.start, row[: len(own)])
        self._examples += len(examples)
        self._batches += 1
        return Batch(rows[:, :-1].clip(min=0), rows[:, 1:].copy())

    def stats(self) -> PipelineStats:
        options, before, now = self._options, self._storage_before, bytes_from_storage()
        return PipelineStats(
            examples=self._examples,
            passes=self._batches * options.batch_size * options.ranks / self._dataset.size,
            skipped=0,
            bytes_read=self._examples * self._dataset.sequence_length * self._tokens.bytes_each,
            storage_bytes=None if before is None or now is None else now - before,
            cache_resolution=None,
            cache_bytes=None,
        )
