"""Made-up data sets."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmark.core.errors import UsageError
from trainmark.data import make_dataset, open_dataset

SIZES = {"images": 24, "validation_images": 9, "classes": 3}


def test_both_formats_hold_the_same_learnable_images(tmp_path, drain, monkeypatch):
    monkeypatch.setattr("trainmark.data.make._RECORDS_PER_SHARD", 10)
    colours = {}
    for format in ("folder", "tfrecords"):
        summary = make_dataset(tmp_path / format, format=format, **SIZES)
        assert 90_000 < summary["bytes"] / 33 < 130_000
        for split, count in (("train", 8), ("val", 3)):
            images, labels = drain(open_dataset(tmp_path / format, split))
            assert np.bincount(labels).tolist() == [count] * 3
            colours[format, split] = np.stack([images[labels == n].mean((1, 2)) for n in range(3)])
    assert_array_equal(colours["folder", "val"], colours["tfrecords", "val"])
    centres = colours["folder", "train"].mean(axis=1)
    distances = np.linalg.norm(colours["folder", "val"][:, :, None] - centres, axis=-1)
    assert distances.argmin(axis=-1).tolist() == [[0] * 3, [1] * 3, [2] * 3]


def test_nothing_is_overwritten(tmp_path, write):
    mine = write("mine.txt", b"mine")
    with pytest.raises(UsageError, match="not empty"):
        make_dataset(tmp_path, format="folder", **SIZES)
    assert list(tmp_path.iterdir()) == [mine]


def test_an_interruption_leaves_no_half_set(tmp_path):
    def interrupt(what, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_dataset(tmp_path, format="folder", progress=interrupt, **SIZES)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tfrecord"}, "tfrecords"),
        ({"classes": 0}, "--classes"),
        ({"images": 2}, "--images"),
        ({"validation_images": -1}, "negative"),
        ({"images": 10**13}, "free"),
    ],
)
def test_impossible_sets_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        make_dataset(tmp_path, **{"format": "folder"} | SIZES | options)
