"""Batches of images, from their files or from the cache."""

import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.core.files import lock, remove_partials, replacing
from trainmark.data.batches import BatchSampler, FillStats, PipelineOptions, Rows
from trainmark.data.dataset import BadExampleError, ImageDataset, Pixels
from trainmark.data.images.crops import (
    CROP_DRAWS,
    Box,
    centre_crop,
    random_crop,
    resolution_before_crop,
    whole,
)
from trainmark.data.images.decode import ImageDecoder, Region
from trainmark.data.images.transform import COLOUR_DRAWS, distort_colours, resize
from trainmark.data.storage import (
    Progress,
    ProgressCounter,
    digest,
    evict,
    fingerprint,
    format_size,
    on_os_error,
    open_fd,
    require_space,
)
from trainmark.data.threads import parallel_map

_VERSION = 2  # raise it when the layout or the stored pixels change
_IMAGES_PER_TASK = 16
_DIMENSION = np.dtype("<i4")


class Cache:
    """Images decoded once into a memory-mapped file.

    The file holds every image as a square, then every image's own height and width (zeros for a bad
    one). For training the square is the whole picture, squeezed, so that crops cover the same parts
    as they do without the cache. For evaluation it is the finished centre crop.
    """

    def __init__(
        self,
        folder: Path,
        dataset: ImageDataset,
        options: PipelineOptions,
        progress: Progress | None,
    ) -> None:
        self._dataset, self._options, self._progress = dataset, options, progress
        side = options.image_size
        self.resolution = resolution_before_crop(side) if options.training else side
        self._square = (self.resolution, self.resolution, 3)
        self._pixel_bytes = dataset.size * 3 * self.resolution**2
        self.bytes = self._pixel_bytes + dataset.size * 2 * _DIMENSION.itemsize

        purpose = (str(dataset.path.resolve()), options.training, self.resolution, options.resize)
        stem = f"{dataset.split}-{self.resolution}px-{digest(*purpose)}"
        files = ProgressCounter(progress, "Checking the source", sum(1 for _ in dataset.files()))
        state = digest(_VERSION, dataset.size, fingerprint(dataset.files(), dataset.path, files))
        path = folder / f"{stem}-{state}.cache"
        with on_os_error(f"use the cache in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            with lock(folder / f"{stem}.lock", waiting=self._report_waiting):
                if not path.is_file() or path.stat().st_size != self.bytes:
                    for stale in folder.glob(f"{stem}-*"):
                        stale.unlink()
                    remove_partials(folder, f"{stem}-*")
                    self._build(path)
                if options.cold:
                    evict([path], ProgressCounter(progress, "Evicting the cache", 1))
                with open_fd(path) as file:
                    self._mapping = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
        content = np.frombuffer(self._mapping, np.uint8)
        self._images = content[: self._pixel_bytes].reshape(-1, *self._square)
        self._dimensions = np.array(content[self._pixel_bytes :]).view(_DIMENSION).reshape(-1, 2)
        # The kernel's own read-ahead would fetch many neighbours for each shuffled image.
        self._mapping.madvise(mmap.MADV_RANDOM)

    def region(self, example: int, choose: Callable[[int, int], Box]) -> tuple[Region, int]:
        """The chosen part of an example, and the bytes read for it."""
        height, width = self._dimensions[example].tolist()
        if not height:
            name = self._dataset.name(example)
            raise BadExampleError(name, "it could not be decoded when the cache was built")
        side = self.resolution
        box = choose(height, width) if self._options.training else whole(height, width)
        rows, columns = box.scaled(side / height, side / width)
        first, size = (example * side + rows.start) * side * 3, (rows.stop - rows.start) * side * 3
        spare = first % mmap.PAGESIZE
        self._mapping.madvise(mmap.MADV_WILLNEED, first - spare, size + spare)  # as one request
        return Region(self._images[example, rows, columns], height, width), size

    def _report_waiting(self) -> None:
        ProgressCounter(
            self._progress, "Waiting for another process to build the cache", self._dataset.size
        )

    def _build(self, path: Path) -> None:
        size = self._dataset.size
        require_space(path.parent, self.bytes, f"The cache of {self._dataset.path}")
        counter = ProgressCounter(
            self._progress, f"Building a cache of {format_size(self.bytes)}", size
        )
        tasks = (range(size)[at : at + _IMAGES_PER_TASK] for at in range(0, size, _IMAGES_PER_TASK))
        all_dimensions = []
        # Written, not mapped: a full disk is then an error rather than a bus fault.
        with replacing(path) as partial_path, partial_path.open("wb") as file:
            for images, dimensions in parallel_map(self._decode, tasks, self._options.threads):
                file.write(images.data)
                all_dimensions.append(dimensions)
                counter.add(len(images))
            file.write(np.concatenate(all_dimensions).data)

    def _decode(self, examples: range) -> tuple[Pixels, NDArray[np.int32]]:
        options = self._options
        decoder = ImageDecoder(self._dataset, self.resolution, options.resize, fast_dct=False)
        choose = whole if options.training else partial(centre_crop, options.image_size)
        images = np.zeros((len(examples), *self._square), np.uint8)
        dimensions = np.zeros((len(examples), 2), _DIMENSION)
        for row, example in enumerate(examples):
            try:
                region, _ = decoder.region(example, choose)
            except BadExampleError:
                if not options.skip_bad:
                    raise
            else:
                resize(region.pixels, images[row], options.resize)
                dimensions[row] = region.height, region.width
        return images, dimensions


class ImageBatchBuilder:
    def __init__(
        self,
        dataset: ImageDataset,
        options: PipelineOptions,
        sampler: BatchSampler,
        progress: Progress | None,
    ) -> None:
        self._dataset, self._options, self._sampler = dataset, options, sampler
        # Colours are drawn even when unused, so that --distortions leaves the crops alone.
        self.draws = CROP_DRAWS + 1 + COLOUR_DRAWS if options.training else 0
        self.rows_per_task: int | None = 16
        self.cache_resolution: int | None = None
        self.cache_bytes: int | None = None
        self._source: ImageDecoder | Cache
        if options.cache is None:
            self._source = ImageDecoder(
                dataset, options.image_size, options.resize, options.training
            )
            if options.cold:
                total = sum(1 for _ in dataset.files())
                evict(dataset.files(), ProgressCounter(progress, "Evicting the data set", total))
        else:
            self._source = Cache(Path(options.cache).expanduser(), dataset, options, progress)
            self.cache_resolution, self.cache_bytes = self._source.resolution, self._source.bytes
            self.rows_per_task = 64

    def fill(self, rows: Rows) -> FillStats:
        stats = FillStats()
        each = zip(rows.examples.tolist(), rows.draws.tolist(), rows.images, strict=True)
        for row, (example, draws, out) in enumerate(each):
            if not self._try_load(example, draws, out, stats) and self._options.training:
                rows.examples[row] = self._replace(rows.positions[row], draws, out, stats)
        return stats

    def _replace(self, position: int, draws: list[float], out: Pixels, stats: FillStats) -> int:
        for example in self._sampler.replacements(position):
            if self._try_load(example, draws, out, stats):
                return example
        raise UsageError(
            f"Too few images in {self._dataset.path} are usable for --skip-bad to replace "
            f"the bad ones, such as {self._dataset.name(stats.bad[-1])}."
        )

    def _try_load(self, example: int, draws: list[float], out: Pixels, stats: FillStats) -> bool:
        options = self._options
        training = options.training
        choose = partial(random_crop, draws) if training else partial(centre_crop, len(out))
        try:
            region, size = self._source.region(example, choose)
        except BadExampleError:
            if not options.skip_bad:
                raise
            stats.bad.append(example)
            return False
        stats.bytes_read += size
        resize(region.pixels, out, options.resize, mirror=training and draws[CROP_DRAWS] < 0.5)
        if training and options.distortions:
            distort_colours(out, draws[-COLOUR_DRAWS:])
        return True
