"""MNIST and CIFAR-10."""

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset

PLANES = np.random.default_rng(0).integers(1, 256, (3, 3072), np.uint8)
IMAGES = PLANES.reshape(3, 3, 32, 32).transpose(0, 2, 3, 1)
LABELS = [9, 0, 4]
BINARY = np.column_stack([LABELS, PLANES]).astype(np.uint8).tobytes()
# The published batches were written by Python 2, whose strings no later pickler emits.
PYTHON_2 = (
    b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    b"(K\x01K\x03M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x24\x00\x00"
    + PLANES.tobytes()
    + b"tbU\x06labels](K\x09K\x00K\x04eu."
)


@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize(("end", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_mnist_spellings(tmp_path, write, idx, drain, joint, end, pack):
    images = IMAGES[:, :28, :28, 0]
    write(f"t10k-images{joint}idx3-ubyte{end}", pack(idx(images)))
    write(f"t10k-labels{joint}idx1-ubyte{end}", pack(idx(LABELS)))
    dataset = open_dataset(tmp_path, "val")
    assert (dataset.format, dataset.split, dataset.size, dataset.classes) == (
        "mnist",
        "test",
        3,
        10,
    )
    batch = drain(dataset)
    assert_array_equal(batch.images, images[..., None])
    assert batch.labels.tolist() == LABELS
    with pytest.raises(UsageError, match=r"only test.*--split"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("images-idx3", lambda content: content[:-1]),
        ("images-idx3", lambda content: content + b"x"),
        ("images-idx3", lambda content: content[:7]),
        ("images-idx3", lambda content: gzip.compress(content)[:-9]),
        ("images-idx3", lambda _: struct.pack(">4I", 0x803, 2**32 - 1, 28, 28)),
        ("images-idx3", lambda _: struct.pack(">4I", 0x803, 10, 2**31, 2**31)),
        ("labels-idx1", lambda content: content[:-1] + b"\x0a"),
        ("labels-idx1", lambda _: struct.pack(">2IB", 0x801, 1, 0)),
    ],
)
def test_damaged_mnist_is_named(digits, file, damage):
    path = digits / f"train-{file}-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=path.name):
        open_dataset(digits)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_batch.bin", BINARY),
        ("cifar-10-batches-bin/test_batch.bin", BINARY),
        ("cifar-10-batches-py/test_batch", PYTHON_2),
        ("test_batch", pickle.dumps({b"data": PLANES, b"labels": LABELS}, 2)),
        ("test_batch", pickle.dumps({"data": np.asfortranarray(PLANES), "labels": LABELS}, 4)),
        ("test_batch", pickle.dumps({b"data": PLANES, b"labels": np.array(LABELS)}, 5)),
    ],
    ids=range(6),
)
def test_cifar_layouts(tmp_path, write, drain, name, content):
    write(name, content)
    batch = drain(open_dataset(tmp_path, "validation"))
    assert_array_equal(batch.images, IMAGES)
    assert batch.labels.tolist() == LABELS


def test_the_sizes_and_class_names_of_small_images(digits, write):
    mnist = open_dataset(digits)
    assert (mnist.file_bytes, mnist.class_names) == (16 + 10 * 28 * 28 + 8 + 10, None)
    root = write("cifar/test_batch.bin", BINARY).parent
    assert open_dataset(root, "test").class_names is None
    write("cifar/batches.meta", pickle.dumps({"label_names": list("abcdefghij")}))
    cifar = open_dataset(root, "test")
    assert (cifar.file_bytes, cifar.class_names) == (len(BINARY), list("abcdefghij"))


def test_a_pickle_runs_no_code(tmp_path, write):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write("test_batch", pickle.dumps(MakesFolder()))
    with pytest.raises(UsageError, match=r"test_batch.*refused"):
        open_dataset(tmp_path, "test")
    assert not (tmp_path / "ran").exists()


def test_missing_and_cut_cifar_batches(tmp_path, write):
    for number in (1, 2, 4):
        write(f"data_batch_{number}.bin", BINARY)
    write("data_batch_5.bin", BINARY[:-1])
    with pytest.raises(UsageError, match=r"data_batch_3\.bin is missing"):
        open_dataset(tmp_path)
    dataset = open_dataset(tmp_path, skip_bad=True)
    assert (dataset.size, dataset.skipped) == (9, 2)


@pytest.mark.parametrize("distortions", [False, True])
@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_only_distortions_shift_and_only_cifar_mirrors(digits, write, drain, name, distortions):
    cifar = write("cifar/test_batch.bin", BINARY).parent
    dataset = open_dataset(digits) if name == "mnist" else open_dataset(cifar, "test")
    side, moves = dataset.image_size, {}
    for image, label in zip(dataset.images, dataset.labels, strict=True):
        padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
        for top, left, mirrored in np.ndindex(9, 9, 2):
            window = padded[top : top + side, left : left + side][:, :: -1 if mirrored else 1]
            moves[window.tobytes(), label] = (top, left, mirrored)
    batch = drain(dataset, training=True, epochs=50, distortions=distortions, batch_size=300)
    seen = [moves[image.tobytes(), label] for image, label in zip(*batch, strict=True)]
    tops, lefts, mirrors = map(set, zip(*seen, strict=True))
    assert tops == lefts == (set(range(9)) if distortions else {4})
    assert mirrors == ({0, 1} if distortions and name == "cifar10" else {0})


def test_two_data_sets_in_one_folder_are_refused(digits, write):
    write("digits/cifar-10-batches-bin/test_batch.bin", BINARY)
    with pytest.raises(UsageError, match=r"MNIST.*CIFAR-10"):
        open_dataset(digits)
