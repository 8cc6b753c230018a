import gzip
import os
import shutil
import signal
import struct

import numpy as np
import pytest

from trainmark.data import make_dataset

GIVEN_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


def pytest_collection_modifyitems(items):
    no_gpu = pytest.mark.skip(reason="needs an NVIDIA GPU")
    for item in items:
        if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
            item.add_marker(no_gpu)


@pytest.fixture(scope="session", autouse=True)
def test_environment(request):
    """One thread a worker, since tests run side by side; and a cache that outlives the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINMARK_CACHE", str(request.config.cache.mkdir("trainmark")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.delenv("MKL_NUM_THREADS", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell's background job ignores it, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def given_gpus(request, monkeypatch):
    """A test marked `gpu` sees the GPUs that pytest was given, and no others."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if GIVEN_GPUS is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GIVEN_GPUS)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_RESULTS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="session")
def mnist(tmp_path_factory):
    """MNIST's format, with a bright bar at a height that tells the class."""
    folder, rng = tmp_path_factory.mktemp("mnist"), np.random.default_rng(0)
    for split, count in (("train", 400), ("t10k", 103)):
        labels = rng.integers(10, size=count).astype(np.uint8)
        images = rng.integers(120, size=(count, 28, 28)).astype(np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder


@pytest.fixture(scope="session")
def cifar10(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("cifar10"), np.random.default_rng(0)
    for name in [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]:
        rows = rng.integers(256, size=(10, 3073)).astype(np.uint8)
        rows[:, 0] = range(10)
        (folder / f"{name}.bin").write_bytes(rows.tobytes())
    return folder


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    make_dataset(folder, format="folder", images=24, validation_images=9, classes=3)
    return folder


@pytest.fixture(scope="session")
def image_records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    make_dataset(folder, format="tfrecords", images=24, validation_images=9, classes=3)
    return folder


@pytest.fixture
def model_file(tmp_path):
    """Write a file whose function is `build`, and give the value of --model."""

    def model_file(source, name="model.py"):
        (tmp_path / name).write_text(source)
        return f"{tmp_path / name}:build"

    return model_file
