"""Which part of an image is used."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_ATTEMPTS = 10
MIN_AREA = 0.08
MAX_ASPECT = 4 / 3
CROP_DRAWS = 2 + 2 * MAX_ATTEMPTS


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def scaled(self, vertical: float, horizontal: float) -> tuple[slice, slice]:
        """The same part of a scaled copy; never empty."""
        return _span(self.top, self.height, vertical), _span(self.left, self.width, horizontal)


def resolution_before_crop(image_size: int) -> int:
    """256 for 224, by ImageNet's convention."""
    return int(image_size * 1.145)


def whole(height: int, width: int) -> Box:
    return Box(0, 0, height, width)


def centre_crop(image_size: int, height: int, width: int) -> Box:
    side = max(1, round(min(height, width) * image_size / resolution_before_crop(image_size)))
    return _centred(height, width, side, side)


def random_crop(draws: Sequence[float], height: int, width: int) -> Box:
    """The distribution of torchvision's RandomResizedCrop, from uniform numbers."""
    for index in range(2, CROP_DRAWS, 2):
        area = height * width * (MIN_AREA + (1 - MIN_AREA) * draws[index])
        aspect = MAX_ASPECT ** (2 * draws[index + 1] - 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
            return Box(int(top), int(left), rows, columns)
    rows, columns = min(height, round(width * MAX_ASPECT)), min(width, round(height * MAX_ASPECT))
    return _centred(height, width, rows, columns)


def _centred(height: int, width: int, rows: int, columns: int) -> Box:
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _span(start: int, length: int, scale: float) -> slice:
    stop = round((start + length) * scale) or 1
    first = round(start * scale)
    return slice(first if first < stop else stop - 1, stop)
