"""Resizing, mirroring and colour changes, written straight into the batch."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from trainmark.data.dataset import Pixels

COLOUR_DRAWS = 4

# Our own threads share out the work; OpenCV's would compete with them.
cv2.setNumThreads(0)

_INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
# OpenCV's filters keep their width when they shrink, and so alias. A blur with this variance
# for each unit of (ratio² − 1) stands in for the wider filter that Pillow would use.
_BLUR_VARIANCES = {"bilinear": 1 / 6, "bicubic": 1 / 12}
_BLUR_FROM_RATIO = 1.5
_AVERAGE_FROM_RATIO = 3

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


def resize(source: Pixels, out: Pixels, method: str, mirror: bool = False) -> None:
    side = len(out)
    if method in _BLUR_VARIANCES and max(source.shape[:2]) > _BLUR_FROM_RATIO * side:
        source = _without_fine_detail(source, side, _BLUR_VARIANCES[method])
    cv2.resize(source, (side, side), dst=out, interpolation=_INTERPOLATIONS[method])
    if mirror:
        cv2.flip(out, 1, dst=out)


def distort_colours(image: Pixels, draws: Sequence[float]) -> None:
    """Change brightness, saturation, hue and contrast in place, as one affine map."""
    brightness = 32 * (2 * draws[0] - 1)
    saturation, contrast = 0.5 + draws[1], 0.5 + draws[2]
    angle = 0.2 * math.tau * (2 * draws[3] - 1)
    cosine, sine = saturation * math.cos(angle), saturation * math.sin(angle)
    colour = _FROM_YIQ @ np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]]) @ _TO_YIQ
    shift = brightness + (1 - contrast) * (colour @ cv2.mean(image)[:3])
    cv2.transform(image, np.column_stack([contrast * colour, shift]), dst=image)


def _without_fine_detail(source: Pixels, side: int, variance: float) -> Pixels:
    height, width = source.shape[:2]
    if max(height, width) > _AVERAGE_FROM_RATIO * side:
        height, width = min(height, 2 * side), min(width, 2 * side)
        source = np.asarray(cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA))
    across, down = (
        math.sqrt(variance * max((length / side) ** 2 - 1, 0.01)) for length in (width, height)
    )
    return np.asarray(cv2.GaussianBlur(source, (3, 3), sigmaX=across, sigmaY=down))
