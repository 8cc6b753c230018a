"""The options that say which examples are read, and how."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.spec.options import Bounds, Needs, option

REAL_DATA = Needs("--data", lambda spec: spec.data)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    group: ClassVar[str] = "Data"

    data: str | None = option(
        None,
        "work",
        "A folder of images, TFRecords, CIFAR-10 or MNIST; for a language model, text or token "
        "files. Default: synthetic data.",
    )
    split: str | None = option(
        None, "work", "Dataset split to read: train (the default), val or test.", needs=REAL_DATA
    )
    image_size: int | None = option(
        None,
        "work",
        "Height and width of input images, in pixels. Default: the dataset's size, otherwise "
        "the model's.",
        Bounds(at_least=1, at_most=16_384),
    )
    classes: int | None = option(
        None,
        "work",
        "Number of classes. Default: detected from the data.",
        Bounds(at_least=1, at_most=10**7),
    )
    label_offset: int | None = option(
        None,
        "work",
        "Label of the first class in TFRecords. Default: detected from the labels.",
        Bounds(at_least=0, at_most=1),
        needs=REAL_DATA,
    )
    distortions: bool = option(
        False,
        "work",
        "Add color augmentation; for MNIST and CIFAR-10, random padded crops.",
        needs=REAL_DATA,
    )
    resize: Literal["nearest", "bilinear", "bicubic", "area"] = option(
        "bilinear", "work", "Interpolation method for resizing images.", needs=REAL_DATA
    )
    cache: bool = option(
        False,
        "work",
        "Decode the images once, and read them from a memory-mapped cache file.",
        needs=REAL_DATA,
    )
    cold: bool = option(
        False, "work", "Evict the dataset from the page cache before the run.", needs=REAL_DATA
    )
    skip_bad: bool = option(
        False, "setting", "Skip and count corrupt examples instead of stopping.", needs=REAL_DATA
    )
    loader_threads: int | None = option(
        None,
        "setting",
        "Number of data-loading threads or processes. Default: one per available core.",
        Bounds(at_least=0, at_most=1024),
        needs=REAL_DATA,
    )
    prefetch: int = option(
        2,
        "setting",
        "Number of batches to prefetch.",
        Bounds(at_least=0, at_most=1024),
        needs=REAL_DATA,
    )
