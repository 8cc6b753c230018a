"""Regions of photographs, decoded from the data set's own files."""

from collections.abc import Callable

from trainmark.data.dataset import BadExampleError, ImageDataset
from trainmark.data.images.crops import Box
from trainmark.data.images.decode import Region, decode


class Originals:
    def __init__(self, dataset: ImageDataset, side: int, method: str, fast_dct: bool) -> None:
        self._dataset, self._hurry = dataset, fast_dct
        # Scaling in the decoder averages pixels, which `nearest` must not do.
        self._least = None if method == "nearest" else side

    def region(self, example: int, choose: Callable[[int, int], Box]) -> tuple[Region, int]:
        """The chosen part of an example, and the bytes read for it."""
        try:
            encoded, size = self._dataset.read(example)
            return decode(encoded, choose, self._least, self._hurry), size
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadExampleError(self._dataset.name(example), reason) from error
