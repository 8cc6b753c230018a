"""Any image that Pillow reads as 8-bit RGB, or the reason why its pixels cannot be known."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 80_000_000

# Not all that Pillow knows: some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_BITS_PER_SAMPLE, _MAX_SAMPLE_VALUE = 258, 281  # TIFF tags
_DARK = 16  # of 255. The most that 12 bits reach when they are read as 16
_UNKNOWN_SCALE = "so the value of white is unknown, unlike in an 8-bit image"


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"it measures {width} by {height}; the limit is {MAX_PIXELS:,} pixels")


def open_rgb(encoded: bytes) -> "Image":
    """Raises ValueError. Pillow's own conversion would turn some images black or white."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
            check_size(image.height, image.width)
            if image.mode == "F" or image.mode.startswith("I"):
                return Image.fromarray(_grey_in_8_bits(image)).convert("RGB")
            return _colour_in_8_bits(image)
    except UnidentifiedImageError as error:
        if encoded.startswith(_TIFF_SIGNATURES):
            raise ValueError(
                "it is a damaged TIFF, or an unsupported kind (float colour, float64, many bands)"
            ) from error
        raise ValueError("it is not an image, or its header is damaged") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds
        raise ValueError(str(error)) from error


def _grey_in_8_bits(image: "Image") -> NDArray[np.uint8]:
    values = np.asarray(image)
    low, high = values.min().item(), values.max().item()
    white = _white_level(image, values, high)
    if not (white and 0 <= low <= high <= white):  # false for NaN too
        kind = "float" if image.mode == "F" else "integer"
        raise ValueError(f"its {kind} values run from {low:g} to {high:g}, {_UNKNOWN_SCALE}")
    return np.asarray(np.rint(values * np.float32(255 / white)), np.uint8)


def _white_level(image: "Image", values: NDArray[Any], high: float) -> int | None:
    if image.mode == "F":
        if high <= 1:
            return 1
        # Just above 1 is more likely an overshoot of 0 to 1 than a black picture.
        return 255 if high >= _DARK or (values == np.rint(values)).all() else None
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    stated = int(tags.get(_MAX_SAMPLE_VALUE, (2**bits - 1,))[0])
    if stated < 2**16 - 1:
        return stated
    if high == 0 or (bits == 32 and high <= 255):
        return 255
    # Cameras and scanners store 8, 10 or 12 bits in 16 without saying so.
    return 2**16 - 1 if high >= _DARK * 256 else None


def _colour_in_8_bits(image: "ImageFile") -> "Image":
    # Pillow keeps the high byte of 16-bit colour, and tells of it only in the raw mode.
    deep = any(f";16{order}" in str(tile[3]) for tile in image.tile for order in "BLN")
    has_alpha = "A" in image.getbands() or "transparency" in image.info
    rgba = image.convert("RGBA") if has_alpha else None
    rgb = (rgba or image).convert("RGB")
    if deep and np.asarray(rgb).max() < _DARK:
        raise ValueError(f"its 16-bit values are all below 4096, {_UNKNOWN_SCALE}")
    if rgba and rgb.getcolors(1) and not rgba.getcolors(1):
        raise ValueError("its picture is all in its transparency, with no background")
    return rgb
