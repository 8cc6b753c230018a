"""The options that say which examples are read, and how."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.spec.options import Bounds, Needs, option

REAL_DATA = Needs("--data", lambda spec: spec.data)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    group: ClassVar[str] = "Data"

    data: str | None = option(
        None, "work", "A folder of images, TFRecords, CIFAR-10 or MNIST. Default: synthetic data."
    )
    split: str | None = option(
        None, "work", "The split to read: train (the default), val or test.", needs=REAL_DATA
    )
    image_size: int | None = option(
        None,
        "work",
        "The side of an image in pixels. Default: the data's own, or else the model's.",
        Bounds(at_least=1, at_most=16_384),
    )
    classes: int | None = option(
        None, "work", "The class count. Default: the data's.", Bounds(at_least=1, at_most=10**7)
    )
    label_offset: int | None = option(
        None,
        "work",
        "The label of the first class in TFRecords. Default: found from the labels.",
        Bounds(at_least=0, at_most=1),
        needs=REAL_DATA,
    )
    distortions: bool = option(
        False, "work", "Add colour changes; for small images, pad and crop.", needs=REAL_DATA
    )
    resize: Literal["nearest", "bilinear", "bicubic", "area"] = option(
        "bilinear", "work", "How photographs are resized.", needs=REAL_DATA
    )
    cache: bool = option(
        False, "work", "Decode once into a memory-mapped file, and read that.", needs=REAL_DATA
    )
    cold: bool = option(
        False, "work", "Evict the data's files from the page cache first.", needs=REAL_DATA
    )
    skip_bad: bool = option(
        False, "setting", "Skip and count damaged examples instead of stopping.", needs=REAL_DATA
    )
    loader_threads: int | None = option(
        None,
        "setting",
        "Threads or processes that load data. Default: the cores allowed.",
        Bounds(at_least=0, at_most=1024),
        needs=REAL_DATA,
    )
    prefetch: int = option(
        2,
        "setting",
        "Batches prepared ahead.",
        Bounds(at_least=0, at_most=1024),
        needs=REAL_DATA,
    )
