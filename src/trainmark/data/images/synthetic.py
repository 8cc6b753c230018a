"""Synthetic JPEG images that cost about as much to decode as ImageNet's."""

import cv2
import numpy as np
import simplejpeg

# Heights and widths that are common in ImageNet, the commonest repeated.
_SHAPES = (*[(375, 500)] * 4, *[(333, 500)] * 2, (500, 375), (500, 333), (480, 640), (240, 320))
_FULL_COLOUR_SHARE = 0.75  # the rest have their colour subsampled
_QUALITY = 94
_GRAIN = 11
_CLASS_STREAM, _IMAGE_STREAM = range(2)


def synthetic_jpeg(seed: int, classes: int, number: int) -> tuple[bytes, int]:
    """An image and its label. A class is a pair of colours, so it survives crops and flips."""
    label = number % classes
    colours = np.random.default_rng([seed, _CLASS_STREAM, label]).uniform(40, 215, (2, 3))
    generator = np.random.default_rng([seed, _IMAGE_STREAM, number])
    height, width = _SHAPES[generator.integers(len(_SHAPES))]
    patches = colours[generator.integers(2, size=(12, 16))] + generator.normal(0, 8, (12, 16, 3))
    smooth = cv2.resize(patches.clip(0, 255).astype(np.uint8), (width, height))
    # Grain sets the file's size, as detail does in a real photograph.
    strength = round(_GRAIN * generator.uniform(0.4, 1.6))
    grain = generator.integers(-strength, strength + 1, (height, width, 3), np.int16)
    pixels = (smooth + grain).clip(0, 255).astype(np.uint8)
    sampling = "444" if generator.random() < _FULL_COLOUR_SHARE else "420"
    return simplejpeg.encode_jpeg(pixels, _QUALITY, colorsubsampling=sampling), label
