"""Recognising image folders, their splits and their classes."""

import os
import shutil

import pytest
from support import run_ok

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset
from trainmark.data.formats import folder


@pytest.fixture
def tree(tmp_path, write, encode, picture):
    def tree(*names):
        for name in names:
            write(name, encode(picture()))
        return tmp_path

    return tree


def test_strays_are_ignored_and_odd_names_are_read(tree, drain):
    root = tree("a/1.JPEG", "a/deep/2.Png", "ü 猫/é.jpg", os.fsdecode(b"a/\xff.jpg"))
    tree("a/._1.jpg", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/x.jpg", ".hidden/x.jpg", "b/x.txt")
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
        (["train/a/x.jpg", "val/x.jpg"], "", "val", "val must be in a folder for each"),
        (["val/a/x.jpg", "test/a/x.jpg"], "", "validation", "only test, val"),
        (["train/a/x.jpg", "val/unknown/x.jpg"], "", "val", "in common"),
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


def test_classes_may_be_more_but_not_fewer(image_set):
    assert open_dataset(image_set, classes=1000).classes == 1000
    with pytest.raises(UsageError, match=r"Label 10 of .*c10 is outside 0 to 9"):
        open_dataset(image_set, classes=10)


def under(folders, *names):
    return [f"{folder}/{name}/x.jpg" for folder in folders.split() for name in names]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("Train", "Test"),
        ("TRAIN", "VAL"),
        ("training", "testing"),
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "valid"),
        ("train", "eval"),
        ("train", "dev"),
        ("train2017", "val2017"),
        ("TrainingSet", "ValidationSet"),
        ("trainset", "test-data"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val"),
        ("Final_Training/Images", "Final_Test/Images"),
        ("my_training", "holdout"),
    ],
)
def test_splits_by_any_usual_name(tree, train, held_out):
    root = tree(*under(f"{train} {held_out} __MACOSX", "cat", "dog"), f"{train}/dog/y.jpg")
    tree("seg_pred/seg_pred/1.jpg")
    assert open_dataset(root).labels.tolist() == [0, 1, 1]
    assert open_dataset(root / train).labels.tolist() == [0, 1, 1]
    scored = open_dataset(root, "val")
    assert (scored.labels.tolist(), scored.class_names) == ([0, 1], ["cat", "dog"])


@pytest.mark.parametrize(
    "files",
    [
        ["train/x.jpg", "truck/x.jpg"],
        ["Train/images/x.jpg", "truck/images/x.jpg"],
        ["mask/x.jpg", "no_mask/x.jpg"],
        ["label_0/x.jpg", "label_1/x.jpg"],
        ["cat_images/x.jpg", "dog_images/x.jpg"],
        ["cat/cat/x.jpg", "cat/x.jpg", "dog/dog/x.jpg", "dog/cat/x.jpg"],
        ["0/1/x.jpg", "0/2/x.jpg", "1/3/x.jpg", "2/4/x.jpg"],
        ["bullet_train/x.jpg", "test_tube/x.jpg"],
        ["freight train/x.jpg", "steam train/x.jpg"],
        ["cat/a/x.jpg", "cat/b/x.jpg", "trainer/c/x.jpg", "trainer/d/x.jpg"],
    ],
)
def test_class_names_stay_classes(tree, files):
    assert open_dataset(tree(*files)).class_names == sorted({file.split("/")[0] for file in files})


def test_tiny_imagenet(tree, write):
    root = tree(*under("train", "n1/images", "n2/images"), "test/images/t.JPEG")
    tree("val/images/v0.JPEG", "val/images/v1.JPEG")
    write("val/val_annotations.txt", b"v0.JPEG\tn2\t0\t0\t9\t9\nv1.JPEG\tn1\t0\t0\t9\t9\n")
    assert open_dataset(root).class_names == ["n1", "n2"]
    scored = open_dataset(root, "val")
    assert scored.labels.tolist() == [0, 1]
    assert list(scored.files()) == [f"{root}/val/images/v{n}.JPEG" for n in (1, 0)]
    with pytest.raises(UsageError, match="test/images must be in a folder for each class"):
        open_dataset(root, "test")


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        (under("zip/set", "a", "b"), "train", r"one class, zip\. Pass --data \S+/zip/set\.$"),
        (under("set/train set/val", "a", "b"), "train", r"Pass --data \S+/set\.$"),
        (under("train_data/train train_data/val", "a", "b"), "train", "holds splits"),
        (under("train/all", "a", "b"), "train", r"Pass --data \S+/train/all\.$"),
        (["a/x.jpg", "a/y.jpg"], "train", "only one class, a. Put each"),
        (["train/a/x.jpg", *under("val", "a", "b")], "train", "only one class"),
        (["Train/x.jpg", "test1/x.jpg", "masks/x.jpg"], "train", "folder for each class"),
        (under("train2014 train2017", "a", "b"), "train", "train2014, train2017 .* could each"),
        (under("train dev eval", "a", "b"), "val", "dev, eval .* could each"),
        (under(". all", "a", "b"), "train", r"copy .*\(a, b\)\. Pass --data \S+/all "),
        (under("train train/all val", "a", "b"), "train", r"copy .* --data \S+/train/all "),
        (under("set data/set", "a", "b", "c"), "train", r"copy .* --data \S+/data/set "),
        (under("train val", "images", "masks"), "val", r"val \(images, masks\) .* not classes"),
        (under(".", "JPEGImages", "SegmentationClass"), "train", "not classes"),
        (under(".", "train_images", "train_masks"), "train", "not classes"),
        ([*under("images", "a", "b"), "plots/x.png"], "train", r"such as \S+/images\."),
        (under("lernen pruefen", "a", "b"), "train", "could be splits or classes"),
        ([*under("set/train set/val", "a", "b"), "figures/x.png"], "train", "seems to hold splits"),
        ([*under("train", "a", "b"), *under("val", "a", "B")], "val", "Rename .*B: .* has b"),
    ],
)
def test_what_is_ambiguous_is_named(tree, files, split, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(tree(*files), split)


def test_the_class_count_settles_an_ambiguity_that_it_can(tree):
    root = tree(*under("train", "steam", "diesel"), "truck/x.jpg", "bus/x.jpg")
    with pytest.raises(UsageError, match=r"could be a split, or a class.*--classes 3"):
        open_dataset(root)
    assert open_dataset(root, classes=3).class_names == ["bus", "train", "truck"]
    shutil.rmtree(root / "bus")
    with pytest.raises(UsageError, match="could be a split"):
        open_dataset(root, classes=2)


def test_classes_may_be_named_like_annotations(tree):
    root = tree("gloves/x.jpg", "masks/x.jpg")
    with pytest.raises(UsageError, match="pass --classes 2"):
        open_dataset(root)
    assert open_dataset(root, classes=2).class_names == ["gloves", "masks"]


def test_no_image_is_left_out_silently(tree):
    root = tree(*under("train val train_extra other", "a", "b"), "train/loose.jpg", "train/a/bare")
    dataset = open_dataset(root)
    assert dataset.size == 3
    assert ["other" in dataset.notes[0], "loose.jpg" in dataset.notes[1]] == [True, True]
    tree("train/b/phone.HEIC")
    with pytest.raises(UsageError, match=r"phone\.HEIC.*not supported"):
        open_dataset(root)
    skipping = open_dataset(root, skip_bad=True)
    assert (skipping.size, skipping.skipped) == (3, 1)


@pytest.mark.framework
def test_the_facts_of_a_data_set(tmp_path, write, encode, picture):
    jpeg = encode(picture(16, 16, 0))
    for number in range(25):
        write(f"images/c{number:02d}/x.jpg", jpeg)
    options = {"model": "trivial", "image_size": 8, "batch_size": 4, "warmup": 1, "steps": 1}
    facts = run_ok(**options, data=tmp_path / "images", classes=1000).data
    assert (facts.examples, facts.bytes, facts.classes) == (25, 25 * len(jpeg), 25)
    assert facts.class_names == [f"c{number:02d}" for number in range(20)]


def test_a_sampled_size_tells_a_copy_from_a_replacement(tmp_path, write, monkeypatch):
    monkeypatch.setattr(folder, "MAX_SIZED_FILES", 10)
    for name, scale, order in (("one", 10, 1), ("copy", 10, -1), ("thumbnails", 1, 1)):
        for number in range(40)[::order]:
            write(f"{name}/{number // 20}/{number}.jpg", bytes(scale * (100 + number)))
    copy, one, small = (open_dataset(path).file_bytes for path in sorted(tmp_path.iterdir()))
    assert one == copy == 10 * small
    assert one == pytest.approx(47_800, rel=0.03)
