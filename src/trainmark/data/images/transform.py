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
# OpenCV's filters keep their width when they shrink, and so alias. From these ratios on, a 1-2-1
# blur beforehand comes closer to the widened filters that Pillow uses.
_BLUR_FROM_RATIO = {"bilinear": 1.55, "bicubic": 1.85}
_AVERAGE_FROM_RATIO = 3

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


def resize(source: Pixels, out: Pixels, method: str, mirror: bool = False) -> None:
    side = len(out)
    if method in _BLUR_FROM_RATIO:
        source = _without_fine_detail(source, side, _BLUR_FROM_RATIO[method])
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


def _without_fine_detail(source: Pixels, side: int, blur_from: float) -> Pixels:
    height, width = source.shape[:2]
    if max(height, width) > _AVERAGE_FROM_RATIO * side:
        height, width = min(height, 2 * side), min(width, 2 * side)
        source = np.asarray(cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA))
    limit = blur_from * side
    if max(height, width) <= limit:
        return source
    kernel = (3 if width > limit else 1, 3 if height > limit else 1)
    return np.asarray(cv2.GaussianBlur(source, kernel, 0))
