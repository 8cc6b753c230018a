"""Batches of small images that are already in memory."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainmark.core.errors import UsageError
from trainmark.data.batches import Filled, Rows
from trainmark.data.dataset import ArrayDataset
from trainmark.data.options import PipelineOptions

_PADDING = 4
_ROWS_PER_TASK = 256


class ArrayBatchBuilder:
    cache_resolution: int | None = None
    cache_bytes: int | None = None

    def __init__(self, dataset: ArrayDataset, options: PipelineOptions) -> None:
        if options.image_size != dataset.image_size:
            raise UsageError(
                f"{dataset.path} holds {dataset.format} images of {dataset.image_size} pixels, "
                f"which are not resized to {options.image_size}. Choose a model for that size."
            )
        if options.cache is not None or options.cold or options.resize != "bilinear":
            raise UsageError(
                f"--cache, --cold and --resize do not apply to {dataset.path}: "
                f"{dataset.format} is read once and held in memory."
            )
        self._dataset = dataset
        distort = options.training and options.distortions
        self.draws = 3 if distort else 0
        # Handing a small batch to threads costs more than making it.
        large = distort and options.batch_size > _ROWS_PER_TASK
        self.rows_per_task: int | None = _ROWS_PER_TASK if large else None

    def fill(self, rows: Rows) -> Filled:
        if self.draws:
            self._shift_and_mirror(rows)
        else:
            # The default mode would copy through a temporary array.
            np.take(self._dataset.images, rows.examples, axis=0, out=rows.images, mode="clip")
        return Filled()

    def _shift_and_mirror(self, rows: Rows) -> None:
        count, side, _, channels = rows.images.shape
        # Each row of pixels is handled as one run of bytes: three at a time is far slower.
        run, margin = side * channels, _PADDING * channels
        images = self._dataset.images.take(rows.examples, axis=0).reshape(count, side, run)
        if self._dataset.mirrorable:
            mirrored = rows.draws[:, 2] < 0.5
            backwards = np.arange(run).reshape(side, channels)[::-1].ravel()
            images[mirrored] = images[mirrored].take(backwards, axis=2)
        padded = np.zeros((count, side + 2 * _PADDING, run + 2 * margin), np.uint8)
        padded[:, _PADDING:-_PADDING, margin:-margin] = images
        top, left = (rows.draws[:, :2] * (2 * _PADDING + 1)).astype(np.intp).T
        windows = sliding_window_view(padded, (1, side, run))
        rows.images[:] = windows[np.arange(count), top, left * channels].reshape(rows.images.shape)
