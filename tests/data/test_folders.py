"""Recognising image folders, their splits and their classes."""

import os

import pytest

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset


@pytest.fixture
def tree(tmp_path, write, encode, picture):
    def tree(*names):
        for name in names:
            write(name, encode(picture()))
        return tmp_path

    return tree


def test_strays_are_ignored_and_odd_names_are_read(tree, drain):
    root = tree("a/1.JPEG", "a/deep/2.Png", "ü 猫/é.jpg", os.fsdecode(b"a/\xff.jpg"))
    tree("a/._1.jpg", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/x.jpg", ".hidden/x.jpg", "logs/x")
    os.mkfifo(root / "a/pipe.jpg")
    (root / "a/deep/loop").symlink_to(root / "a")
    dataset = open_dataset(root)
    assert (dataset.format, dataset.classes, dataset.image_size) == ("folder", 2, None)
    assert drain(dataset).labels.tolist() == [0, 0, 0, 1]


def test_classes_are_numbered_alike_in_every_split(tree):
    root = tree("train/a/x.jpg", "train/c/x.jpg", "val/b/x.jpg", "val/c/x.jpg")
    for path, split, labels in [
        (root, "train", [0, 2]),
        (root, "test", [1, 2]),
        (root / "train", "train", [0, 2]),
        (root / "val", "val", [1, 2]),
    ]:
        dataset = open_dataset(path, split)
        assert (dataset.labels.tolist(), dataset.classes) == (labels, 3)


def test_a_class_may_be_called_train(tree):
    assert open_dataset(tree("bus/x.jpg", "train/x.jpg")).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("files", "below", "split", "message"),
    [
        (["a/x.jpg"], "", "val", "only train.*--split"),
        (["train/a/x.jpg", "val/a/x.jpg"], "val", "train", "only val"),
        (["train/a/x.jpg", "val/a/x.jpg"], "train", "val", "only train"),
        (["train/a/x.jpg", "val/x.jpg"], "", "val", "only train"),
        (["val/a/x.jpg", "test/a/x.jpg"], "", "validation", "only test, val"),
        (["train/a/x.jpg", "val/images/x.jpg"], "", "val", "in common"),
        (["train/x.jpg", "val/x.jpg"], "", "train", "folder for each class"),
        (["x.jpg"], "", "train", "Found no data set"),
        (["x.jpg"], "x.jpg", "train", "not a folder"),
        ([], "absent", "train", "does not exist"),
        ([], "", "trian", "Did you mean train"),
    ],
)
def test_no_split_stands_in_for_another(tree, files, below, split, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(tree(*files) / below, split)


def test_classes_may_be_more_but_not_fewer(photos):
    assert open_dataset(photos, classes=1000).classes == 1000
    with pytest.raises(UsageError, match=r"Label 10 of .*c10 is outside 0 to 9"):
        open_dataset(photos, classes=10)
