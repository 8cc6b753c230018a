"""TFRecord shards: labels, damage and the index."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset
from trainmark.data.images.crops import whole
from trainmark.data.images.decode import decode
from trainmark.data.records.codec import encode_example


@pytest.fixture
def shard(write, encode, picture):
    def shard(name, labels):
        return write(name, b"".join(encode_example(encode(picture()), label) for label in labels))

    return shard


@pytest.mark.parametrize(
    ("train", "validation", "offset", "classes"),
    [([0, 1, 2], [1], 0, 3), ([1, 2, 300], [2], 1, 300), ([1, 2], [0, 3], 0, 4)],
)
def test_all_splits_share_one_numbering(tmp_path, shard, drain, train, validation, offset, classes):
    shard("train-00000-of-00001", train)
    shard("validation-00000-of-00001", validation)
    for split, stored in (("train", train), ("val", validation)):
        dataset = open_dataset(tmp_path, split)
        assert (dataset.label_offset, dataset.classes) == (offset, classes)
        assert (drain(dataset).labels + offset).tolist() == stored


def test_the_offset_and_classes_can_be_given(tmp_path, shard):
    shard("train-00000-of-00001", [1, 1000])
    assert open_dataset(tmp_path, label_offset=0).classes == 1001
    assert open_dataset(tmp_path, classes=1000).labels.tolist() == [0, 999]


@pytest.mark.parametrize(
    ("labels", "options"),
    [([0, 1], {"label_offset": 1}), ([0, 5], {"classes": 5}), ([-1, 3], {}), ([1, 2**63 - 1], {})],
)
def test_a_label_out_of_range_is_an_error(tmp_path, shard, labels, options):
    shard("train-00000-of-00001", labels)
    with pytest.raises(UsageError, match=r"Label .*train-00000-of-00001"):
        open_dataset(tmp_path, skip_bad=True, **options)


def test_a_missing_shard_is_named_or_counted(tmp_path, shard):
    shard("train-00000-of-00003", [0])
    shard("train-00002-of-00003", [1])
    with pytest.raises(UsageError, match=r"train-00001-of-00003.*missing"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, skip_bad=True).skipped == 1
    shard("train-00001-of-00002", [1])
    with pytest.raises(UsageError, match="one set"):
        open_dataset(tmp_path, skip_bad=True)


def test_any_flipped_bit_is_found_and_never_moves_a_label(tmp_path, shard, drain, pipeline):
    path = shard("train-00000-of-00001", [1, 3, 2, 1, 3])
    content = path.read_bytes()
    length = len(content) // 5
    near_the_ends = [*range(0, 64, 2), *range(length - 40, length)]
    for at in (2 * length + offset for offset in (*near_the_ends, length // 2)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        with pytest.raises(UsageError, match=path.name):
            drain(open_dataset(tmp_path))
        batches = pipeline(open_dataset(tmp_path, skip_bad=True), skip_bad=True, batch_size=5)
        assert next(batches).labels.tolist() in ([0, 2], [0, 2, 0, 2])
        assert batches.stats().skipped == 1


@pytest.mark.parametrize("keep", [0, 5, -1, -500])
def test_a_cut_shard_stops_only_its_own_split(tmp_path, shard, keep):
    shard("train-00000-of-00001", [0, 1])
    path = shard("validation-00000-of-00001", [0, 1])
    path.write_bytes(path.read_bytes()[:keep])
    assert open_dataset(tmp_path).size == 2
    with pytest.raises(UsageError, match=path.name):  # as recalled from the kept index
        open_dataset(tmp_path, "val")


def test_the_index_reads_little_and_is_kept(tmp_path, write, private_cache, monkeypatch):
    records = [encode_example(bytes(100_000), label) for label in range(100)]
    path = write("train-00000-of-00001", b"".join(records))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert open_dataset(tmp_path).size == 100
    assert sum(sizes) < path.stat().st_size / 20
    sizes.clear()
    assert (open_dataset(tmp_path).size, sizes) == (100, [])
    os.truncate(next(private_cache.glob("*.npz")), 200)
    assert open_dataset(tmp_path).size == 100
    path.write_bytes(records[0] + records[1])
    assert open_dataset(tmp_path).size == 2


WRITE_WITH_TENSORFLOW = """
import pathlib, sys, numpy as np, tensorflow as tf
from tensorflow.train import BytesList, Example, Feature, Features, FloatList, Int64List
image_set, out = map(pathlib.Path, sys.argv[1:])
pixels = {}
with tf.io.TFRecordWriter(str(out / "train-00000-of-00001")) as writer:
    for number, file in enumerate(sorted(image_set.rglob("*.jpg"))):
        jpeg = file.read_bytes()
        features = {
            "a/long/one": Feature(bytes_list=BytesList(value=[bytes(500 * number)])),
            "image/class/label": Feature(int64_list=Int64List(value=[number + 1])),
            "image/encoded": Feature(bytes_list=BytesList(value=[jpeg])),
            "image/object/bbox/xmin": Feature(float_list=FloatList(value=[0.1])),
        }
        example = Example(features=Features(feature=features))
        writer.write(example.SerializeToString(deterministic=True))
        pixels[str(number)] = tf.io.decode_jpeg(jpeg, 3, dct_method="INTEGER_ACCURATE")
ours = next(iter(tf.data.TFRecordDataset(str(out / "ours"))))
label = Example.FromString(ours.numpy()).features.feature["image/class/label"].int64_list.value
np.savez(out / "read.npz", label=label, **pixels)
"""


@pytest.mark.slow
def test_tensorflow_and_we_read_each_other(tmp_path, image_set, shard):
    shard("ours", [7])
    subprocess.run([sys.executable, "-c", WRITE_WITH_TENSORFLOW, image_set, tmp_path], check=True)
    dataset = open_dataset(tmp_path)
    assert (dataset.label_offset, dataset.labels.tolist()) == (1, list(range(11)))
    with np.load(tmp_path / "read.npz") as read:
        assert read["label"].tolist() == [7]
        for index in range(11):
            pixels = decode(dataset.read(index)[0], whole, None).pixels
            assert_array_equal(pixels, read[str(index)])


def test_shards_by_other_names(tmp_path, shard):
    train = shard("Training/flowers-train.tfrecord-00000-of-00001", [0, 2, 2])
    shard("valid-00000-of-00001", [5])
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.classes_found, dataset.class_names) == (6, 3, None)
    assert dataset.file_bytes == train.stat().st_size
    assert open_dataset(tmp_path, "val").labels.tolist() == [5]


def test_one_label_is_refused(tmp_path, shard):
    shard("train-00000-of-00001", [3, 3])
    with pytest.raises(UsageError, match="only one class"):
        open_dataset(tmp_path, classes=10)


def test_the_offset_is_not_guessed_for_another_sets_checkpoint(tmp_path, shard):
    shard("validation-00000-of-00001", [1, 9])
    with pytest.raises(UsageError, match="--label-offset 0 or 1"):
        open_dataset(tmp_path, "val", classes=10)
    assert open_dataset(tmp_path, "val", classes=10, label_offset=0).labels.tolist() == [1, 9]
