"""Encoded bytes to the RGB pixels of one region, doing no more work than that takes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg

from trainmark.data.dataset import BadExampleError, ImageDataset, Pixels
from trainmark.data.images.convert import check_size, open_rgb
from trainmark.data.images.crops import Box

_END_OF_IMAGE = b"\xff\xd9"
_SEQUENTIAL, _PROGRESSIVE, _RESTARTS, _SCAN = (0xC0, 0xC1), 0xC2, 0xDD, 0xDA
# libjpeg's words for a scan that has bytes to spare, and for one that has lost pixels.
_SURPLUS = "extraneous bytes before marker 0xd9"
_DATA_LOSS = ("premature end", "bad huffman code", "instead of rst")


class Region(NamedTuple):
    pixels: Pixels
    height: int  # of the whole image, at its own scale
    width: int


class _Frame(NamedTuple):
    height: int
    width: int
    height_at: int  # the offset of the height in the file
    single_scan: bool  # rows are decoded from top to bottom in one unbroken run


def decode(
    encoded: bytes, choose: Callable[[int, int], Box], min_side: int | None, fast_dct: bool = False
) -> Region:
    """Decode the box that `choose(height, width)` picks, or raise ValueError.

    The region may come out reduced, down to `min_side` pixels on its short side. With `fast_dct`,
    libjpeg's faster arithmetic is used, and rows below the region may stay unread if the file
    has its proper ending.
    """
    frame = _read_frame(encoded)
    if frame:
        check_size(frame.height, frame.width)
        box = choose(frame.height, frame.width)
        try:
            pixels = _decode_jpeg(encoded, frame, box, min_side, fast_dct)
            return Region(pixels, frame.height, frame.width)
        except ValueError as error:
            # Pillow would paint the lost pixels grey. It decides on all other errors.
            if any(words in str(error).lower() for words in _DATA_LOSS):
                raise ValueError(f"the image is truncated or damaged ({error})") from error
    pixels = np.asarray(open_rgb(encoded))
    height, width = pixels.shape[:2]
    return Region(pixels[choose(height, width).scaled(1, 1)], height, width)


def _read_frame(encoded: bytes) -> _Frame | None:
    """The layout of an ordinary grey or three-channel JPEG; None for anything else."""
    if not encoded.startswith(b"\xff\xd8"):
        return None
    at, frame_at, restarts = 2, 0, False
    while at + 10 <= len(encoded) and encoded[at] == 0xFF:
        marker = encoded[at + 1]
        if marker == _SCAN and frame_at:
            kind, channels = encoded[frame_at + 1], encoded[frame_at + 9]
            if channels not in (1, 3):
                return None
            height, width = divmod(
                int.from_bytes(encoded[frame_at + 5 : frame_at + 9], "big"), 2**16
            )
            single_scan = kind in _SEQUENTIAL and encoded[at + 4] == channels and not restarts
            return _Frame(height, width, frame_at + 5, single_scan)
        length = encoded[at + 2] << 8 | encoded[at + 3]
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            frame_at = at
        restarts |= marker == _RESTARTS and encoded[at + 4 : at + 6] != b"\0\0"
        at += 2 + length
    return None


def _decode_jpeg(
    encoded: bytes, frame: _Frame, box: Box, min_side: int | None, fast_dct: bool
) -> Pixels:
    # Halves only: libjpeg-turbo has no SIMD for its other scales.
    shrink = 1
    while min_side and shrink < 8 and min(box.height, box.width) >= 2 * shrink * min_side:
        shrink *= 2
    source: bytes | bytearray = encoded
    height = frame.height
    if fast_dct and frame.single_scan and encoded.endswith(_END_OF_IMAGE):
        # The decoder cannot crop, but it stops at whatever height the header states.
        # Huffman decoding, over half the time, cannot skip what lies above or beside the crop.
        height = min(height, box.top + box.height + shrink)
        source = bytearray(encoded)
        source[frame.height_at : frame.height_at + 2] = height.to_bytes(2, "big")
    pixels = np.empty((-(-height // shrink), -(-frame.width // shrink), 3), np.uint8)
    rows, columns = pixels.shape[:2] if shrink > 1 else (0, 0)
    try:
        simplejpeg.decode_jpeg(
            source,
            fastdct=fast_dct,
            fastupsample=fast_dct,
            min_height=rows,
            min_width=columns,
            buffer=pixels,
        )
    except ValueError as error:
        # Decoding ends at the first warning, and a single scan makes this one after its last row.
        if not (frame.single_scan and _SURPLUS in str(error)):
            raise
    return pixels[box.scaled(1 / shrink, 1 / shrink)]


class ImageDecoder:
    """Reads regions from the data set's own files, as Cache does from its file."""

    def __init__(self, dataset: ImageDataset, side: int, method: str, fast_dct: bool) -> None:
        self._dataset, self._fast_dct = dataset, fast_dct
        # Scaling in the decoder averages pixels, which `nearest` must not do.
        self._min_side = None if method == "nearest" else side

    def region(self, example: int, choose: Callable[[int, int], Box]) -> tuple[Region, int]:
        """The chosen part of an example, and the bytes read for it."""
        try:
            encoded, size = self._dataset.read(example)
            return decode(encoded, choose, self._min_side, self._fast_dct), size
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadExampleError(self._dataset.name(example), reason) from error
