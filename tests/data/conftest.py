"""Small real files, and ways to run a pipeline over them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from trainmark.data import Batch, Pipeline, PipelineOptions


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("trainmark-cache")
    monkeypatch.setenv("TRAINMARK_CACHE", str(folder))
    return folder


@pytest.fixture
def encode():
    def encode(image, format="JPEG", **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        buffer = io.BytesIO()
        image.save(buffer, format, **{"quality": 92, **options} if format == "JPEG" else options)
        return buffer.getvalue()

    return encode


@pytest.fixture
def picture():
    """Smooth shapes with a little grain, like a photograph."""

    def picture(height=60, width=80, seed=0):
        generator = np.random.default_rng(seed)
        coarse = Image.fromarray(generator.integers(30, 226, (6, 8, 3), np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
        return (smooth + generator.normal(0, 4, smooth.shape)).clip(0, 255).astype(np.uint8)

    return picture


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return write


@pytest.fixture
def two_classes(write):
    """The smallest data set that holds this image."""

    def two_classes(content):
        write("set/a/x.jpg", content)
        return write("set/b/x.jpg", content).parents[1]

    return two_classes


@pytest.fixture
def image_set(tmp_path, write, encode, picture):
    """Eleven images, each a class of its own, so that a label tells which it is."""
    for number in range(11):
        write(f"image_set/c{number:02d}/x.jpg", encode(picture(50 + number, 90 - number, number)))
    return tmp_path / "image_set"


@pytest.fixture
def idx():
    def idx(array):
        array = np.asarray(array, np.uint8)
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        return header + array.tobytes()

    return idx


@pytest.fixture
def digits(tmp_path, write, idx):
    """Ten MNIST training images, labelled 0 to 9."""
    images = np.random.default_rng(0).integers(1, 256, (10, 28, 28))
    write("digits/train-images-idx3-ubyte", idx(images))
    write("digits/train-labels-idx1-ubyte", idx(range(10)))
    return tmp_path / "digits"


@pytest.fixture
def pipeline():
    """Make pipelines with small defaults, and close them after the test."""
    made = []

    def pipeline(dataset, *, allocate=None, progress=None, **options):
        defaults = {"batch_size": 4, "image_size": dataset.image_size or 32, "training": False}
        options = PipelineOptions(**defaults | options)
        made.append(Pipeline(dataset, options, allocate=allocate, progress=progress))
        return made[-1]

    yield pipeline
    for each in made:
        each.close()


@pytest.fixture
def drain(pipeline):
    """All that a pipeline delivers, as one batch."""

    def drain(dataset, **options):
        return Batch(*map(np.concatenate, zip(*pipeline(dataset, **options), strict=True)))

    return drain
