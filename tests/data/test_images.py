"""Pixels against Pillow, odd images, and bad ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from trainmark.core.errors import UsageError
from trainmark.data import RESIZE_METHODS, open_dataset
from trainmark.data.images.crops import CROP_DRAWS, Box, random_crop
from trainmark.data.images.decode import decode
from trainmark.data.images.transform import distort_colours, resize

FILTERS = {
    "nearest": Image.NEAREST,
    "bilinear": Image.BILINEAR,
    "bicubic": Image.BICUBIC,
    "area": Image.BOX,
}
JPEG_KINDS = [
    {"subsampling": 0},
    {"subsampling": 2},
    {"progressive": True},
    {"restart_marker_rows": 1},
]


def difference(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other)).mean()


@pytest.mark.parametrize("kind", JPEG_KINDS, ids=str)
@pytest.mark.parametrize("method", RESIZE_METHODS)
def test_random_regions_are_close_to_pillow(write, encode, picture, kind, method):
    generator = np.random.default_rng(0)
    for seed in range(6):
        height, width = generator.integers(40, 700, 2).tolist()
        path = write("x.jpg", encode(picture(height, width, seed), **kind))
        box = random_crop(generator.random(CROP_DRAWS), height, width)
        out = np.empty((64, 64, 3), np.uint8)
        least = None if method == "nearest" else 64
        resize(decode(path.read_bytes(), lambda *_, box=box: box, least, True).pixels, out, method)
        with Image.open(path) as image:
            crop = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
        assert difference(out, crop.resize((64, 64), FILTERS[method])) < 4


@pytest.mark.parametrize("kind", JPEG_KINDS, ids=str)
def test_stopping_below_the_crop_changes_no_pixel(encode, picture, kind):
    jpeg = encode(picture(70, 40), **kind)
    for rows in range(1, 71):
        # Bytes after the ending turn the shortcut off.
        short, full = (
            decode(content, lambda *_, rows=rows: Box(0, 0, rows, 40), 16, True).pixels
            for content in (jpeg, jpeg + b"\0")
        )
        assert_array_equal(short, full)


@pytest.mark.parametrize("side", [110, 150, 500])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_fine_detail_does_not_alias(two_classes, encode, drain, side, format):
    stripes = np.tile(np.array([0, 255], np.uint8), (side, side // 2))
    root = two_classes(encode(stripes, format))
    assert drain(open_dataset(root), image_size=56).images.std() < 12


def test_evaluation_is_resize_then_centre_crop(two_classes, encode, picture, drain):
    pixels = picture(384, 576)
    root = two_classes(encode(pixels))
    expected = Image.fromarray(pixels).resize((384, 256), Image.BILINEAR).crop((80, 16, 304, 240))
    assert difference(drain(open_dataset(root), image_size=224).images[0], expected) < 2.5


def test_training_crops_vary_and_half_are_mirrored(two_classes, encode, drain):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    root = two_classes(encode(ramp))
    images = drain(open_dataset(root), training=True, epochs=100, batch_size=50).images
    spans = images[:, 0, -1, 0].astype(int) - images[:, 0, 0, 0]
    assert 0.38 < (spans < 0).mean() < 0.62
    assert 55 < abs(spans).min() < 95 < 230 < abs(spans).max()


def test_crops_stay_inside_any_image():
    generator = np.random.default_rng(0)
    for height, width in (10 ** generator.uniform(0, 3.5, (2000, 2))).astype(int).tolist():
        box = random_crop(generator.random(CROP_DRAWS), height, width)
        assert 0 <= box.top < box.top + box.height <= height
        assert 0 <= box.left < box.left + box.width <= width


def test_colour_changes(picture, image_set, drain):
    image = picture()
    distort_colours(image, [0.5] * 4)
    assert_array_equal(image, picture())
    distort_colours(image, [1, 0.5, 0.5, 0.5])
    assert_array_equal(image, (picture() + 32.0).clip(0, 255))
    plain, distorted = (
        drain(open_dataset(image_set), training=True, epochs=1, distortions=on)
        for on in (False, True)
    )
    assert difference(plain.images, distorted.images) > 5


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("RGB", (200, 90, 20), "JPEG", (200, 90, 20)),
        ("CMYK", (55, 165, 235, 0), "JPEG", (200, 90, 20)),
        ("RGBA", (200, 90, 20, 128), "PNG", (200, 90, 20)),
        ("P", (200, 90, 20), "PNG", (200, 90, 20)),
        ("LA", (90, 128), "PNG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("1", 1, "BMP", (255, 255, 255)),
    ],
)
@pytest.mark.parametrize("size", [(1, 1), (300, 2), (90, 70)])
def test_odd_images(two_classes, encode, drain, mode, colour, format, expected, size):
    root = two_classes(encode(Image.new(mode, size, colour), format))
    assert difference(drain(open_dataset(root)).images, expected) < 2
    assert difference(drain(open_dataset(root), training=True, epochs=2).images, expected) < 2


@pytest.mark.parametrize("kind", JPEG_KINDS, ids=str)
def test_harmless_extra_bytes_are_accepted(encode, picture, kind):
    jpeg = encode(picture(), **kind)
    tables = jpeg.index(b"\xff\xdb")
    expected, *others = (
        decode(content, lambda *size: Box(0, 0, *size), None).pixels
        for content in (
            jpeg,
            jpeg + b"trailer",
            jpeg[:-2] + bytes(40) + jpeg[-2:],
            jpeg[:tables] + b"\0\0" + jpeg[tables:],
        )
    )
    assert max(difference(other, expected) for other in others) < 1


@pytest.mark.parametrize("kind", [*JPEG_KINDS, {"format": "PNG"}], ids=str)
def test_truncation_is_found_whatever_the_crop(encode, picture, kind):
    content = encode(picture(200, 100), **kind)
    for length in np.linspace(0, len(content) - 40, 60, dtype=int):
        with pytest.raises(ValueError, match=r"(?i)truncated|damaged"):
            decode(content[:length], lambda *_: Box(0, 0, 8, 8), 8, True)


def test_a_hole_within_the_crop_is_found(encode, picture):
    jpeg = encode(picture(200, 100))
    with pytest.raises(ValueError, match="damaged"):
        decode(jpeg[: len(jpeg) // 2] + jpeg[-2:], lambda *_: Box(0, 0, 150, 8), 8, True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("side", [9000, 65000])
def test_the_pixel_limit_is_applied_to_the_header(two_classes, encode, drain, mode, side):
    jpeg = bytearray(encode(Image.new(mode, (8, 8))))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = side.to_bytes(2, "big") * 2
    with pytest.raises(UsageError, match=r"x\.jpg.*80,000,000 pixels"):
        drain(open_dataset(two_classes(jpeg)))


@pytest.fixture
def two_bad(image_set):
    dataset = open_dataset(image_set)
    (image_set / "c03/x.jpg").write_bytes((image_set / "c03/x.jpg").read_bytes()[:-200])
    (image_set / "c07/x.jpg").unlink()
    return dataset


def test_a_bad_image_reaches_the_consumer_by_name(two_bad, drain):
    with pytest.raises(UsageError, match=r"c03/x\.jpg.*truncated.*--skip-bad"):
        drain(two_bad, threads=3)


@pytest.mark.parametrize("size", [1, 4])
def test_evaluation_leaves_bad_images_out(two_bad, pipeline, size):
    batches = pipeline(two_bad, skip_bad=True, batch_size=size)
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    assert labels.tolist() == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert_array_equal(images[5], next(pipeline(two_bad, batch_size=1, start=6)).images[0])
    assert (batches.stats().skipped, batches.stats().examples) == (2, 9)


def test_training_replaces_bad_images_reproducibly(two_bad, drain):
    common = {"skip_bad": True, "training": True, "epochs": 4}
    one, other = drain(two_bad, **common), drain(two_bad, threads=3, batch_size=11, **common)
    assert len(one.labels) == 44
    assert not {3, 7} & set(one.labels)
    assert_array_equal(one.images, other.images)
    assert_array_equal(one.labels, other.labels)


def test_nothing_to_replace_with_is_an_error(two_classes, drain):
    root = two_classes(b"")
    with pytest.raises(UsageError, match=r"Too few.*x\.jpg"):
        drain(open_dataset(root), training=True, skip_bad=True)
