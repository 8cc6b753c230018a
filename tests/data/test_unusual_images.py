"""Images of more than 8 bits, and with transparency."""

import importlib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from trainmark.core.errors import UsageError
from trainmark.data import PipelineOptions, open_dataset
from trainmark.data.images.convert import open_rgb

RAMP = np.arange(256).reshape(16, 16)
COLOUR = np.stack([RAMP] * 3, axis=-1)
TWELVE_BITS = np.rint(RAMP * 4095 / 255).astype(np.uint16)


@pytest.mark.parametrize(
    ("values", "format", "options"),
    [
        (np.float32(RAMP / 255), "TIFF", {}),
        (np.float32(RAMP), "TIFF", {}),
        (np.float32(RAMP * 0.999), "TIFF", {}),
        (np.int32(RAMP), "TIFF", {}),
        (np.int32(RAMP * 257), "TIFF", {}),
        (np.uint16(RAMP * 257), "TIFF", {}),
        (np.uint16(RAMP * 257), "PNG", {}),
        (np.uint16(RAMP * 257), "PPM", {}),
        (TWELVE_BITS, "TIFF", {"tiffinfo": {281: 4095}}),
    ],
)
def test_deep_grey_keeps_its_brightness(encode, values, format, options):
    assert_array_equal(open_rgb(encode(values, format, **options)), COLOUR)


@pytest.mark.parametrize("extension", [".png", ".tiff"])
def test_deep_colour(extension):
    assert_array_equal(open_rgb(cv2.imencode(extension, np.uint16(COLOUR * 257))[1]), COLOUR)
    with pytest.raises(ValueError, match="white is unknown"):
        open_rgb(cv2.imencode(extension, np.uint16(COLOUR * 16))[1].tobytes())


@pytest.mark.parametrize(
    "values",
    [
        TWELVE_BITS,
        np.float32(RAMP / 250),
        np.float32(RAMP / 127.5 - 1),
        np.float32(RAMP * 9),
        np.float32(np.where(RAMP, 0.5, np.nan)),
        np.int32(RAMP - 100),
        np.int32(RAMP << 20),
        np.float32(COLOUR / 255),
    ],
)
def test_an_unknown_scale_is_refused_by_name(two_classes, drain, values):
    root = two_classes(cv2.imencode(".tiff", values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1])
    with pytest.raises(UsageError, match=r"x\.jpg.*(white is unknown|unsupported kind)"):
        drain(open_dataset(root))


@pytest.mark.parametrize(("format", "transparency"), [("GIF", 0), ("PNG", bytes(range(256)))])
def test_a_palette_with_transparency_keeps_its_colours(encode, format, transparency):
    image = Image.fromarray(np.uint8(RAMP)).convert("P")
    assert_array_equal(open_rgb(encode(image, format, transparency=transparency)), COLOUR)


def test_a_picture_drawn_in_alpha_alone_is_refused(encode):
    with pytest.raises(ValueError, match="transparency"):
        open_rgb(encode(np.uint8(np.dstack([0 * COLOUR, RAMP])), "PNG"))


@pytest.mark.framework
@pytest.mark.parametrize("loader", ["dataloader", pytest.param("tfdata", marks=pytest.mark.slow)])
def test_the_other_loaders_agree(two_classes, encode, loader):
    load = importlib.import_module(f"trainmark.benchmarks.input.{loader}").load
    options = PipelineOptions(batch_size=2, image_size=8, training=False)
    workers = int(loader == "tfdata")
    for values, format in ((np.float32(0.4), "TIFF"), (np.uint8(102), "PNG")):
        root = two_classes(encode(np.full((16, 16), values), format))
        assert next(load(open_dataset(root), options, workers)).images.mean() == pytest.approx(
            102, abs=1
        )
    with pytest.raises(UsageError, match="white is unknown"):
        next(load(open_dataset(two_classes(encode(TWELVE_BITS, "PNG"))), options, workers))
