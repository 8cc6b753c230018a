"""Batches of photographs, from their files or from the cache."""

from functools import partial
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.data.batches import Filled, Rows
from trainmark.data.dataset import BadExampleError, ImageDataset, Pixels
from trainmark.data.images.cache import Cache
from trainmark.data.images.crops import CROP_DRAWS, centre_crop, random_crop
from trainmark.data.images.originals import Originals
from trainmark.data.images.transform import COLOUR_DRAWS, distort_colours, resize
from trainmark.data.options import PipelineOptions
from trainmark.data.order import Order
from trainmark.data.progress import Progress, Tally
from trainmark.data.storage import evict


class ImageBatchBuilder:
    def __init__(
        self,
        dataset: ImageDataset,
        options: PipelineOptions,
        order: Order,
        progress: Progress | None,
    ) -> None:
        self._dataset, self._options, self._order = dataset, options, order
        # Colours are drawn even when unused, so that --distortions leaves the crops alone.
        self.draws = CROP_DRAWS + 1 + COLOUR_DRAWS if options.training else 0
        self.rows_per_task: int | None = 16
        self.cache_resolution: int | None = None
        self.cache_bytes: int | None = None
        self._source: Originals | Cache
        if options.cache is None:
            self._source = Originals(dataset, options.image_size, options.resize, options.training)
            if options.cold:
                total = sum(1 for _ in dataset.files())
                evict(dataset.files(), Tally(progress, "Evicting the data set", total))
        else:
            self._source = Cache(Path(options.cache).expanduser(), dataset, options, progress)
            self.cache_resolution, self.cache_bytes = self._source.resolution, self._source.bytes
            self.rows_per_task = 64

    def fill(self, rows: Rows) -> Filled:
        filled = Filled()
        each = zip(rows.examples.tolist(), rows.draws.tolist(), rows.images, strict=True)
        for row, (example, draws, out) in enumerate(each):
            if not self._try(example, draws, out, filled) and self._options.training:
                rows.examples[row] = self._replace(rows.positions[row], draws, out, filled)
        return filled

    def _replace(self, position: int, draws: list[float], out: Pixels, filled: Filled) -> int:
        for example in self._order.replacements(position):
            if self._try(example, draws, out, filled):
                return example
        raise UsageError(
            f"Too few images in {self._dataset.path} are usable for --skip-bad to replace "
            f"the bad ones, such as {self._dataset.name(filled.bad[-1])}."
        )

    def _try(self, example: int, draws: list[float], out: Pixels, filled: Filled) -> bool:
        options = self._options
        training = options.training
        choose = partial(random_crop, draws) if training else partial(centre_crop, len(out))
        try:
            region, size = self._source.region(example, choose)
        except BadExampleError:
            if not options.skip_bad:
                raise
            filled.bad.append(example)
            return False
        filled.bytes_read += size
        resize(region.pixels, out, options.resize, mirror=training and draws[CROP_DRAWS] < 0.5)
        if training and options.distortions:
            distort_colours(out, draws[-COLOUR_DRAWS:])
        return True
