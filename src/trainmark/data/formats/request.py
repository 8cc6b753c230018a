"""What the user asked for, and what all formats share: split names and label numbering."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data.dataset import Integers
from trainmark.data.storage import Progress

HELD_OUT = ("val", "validation", "test")
SPLITS = ("train", *HELD_OUT)
UNLABELLED = "unlabelled"

_WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validate|eval|evaluation|dev|holdout|heldout",
    "validation": "validation",
    "test": "test|testing|tst",
    UNLABELLED: "pred|predict|predictions?|unlabell?ed",
}
_PATTERNS = {
    split: re.compile(rf"(?:{words})(?:set|data|dataset|images|imgs)?")
    for split, words in _WORDS.items()
}

MAX_CLASSES = 1_000_000


def split_of(name: str) -> str | None:
    """`train` for Train, seg_train, train2017 or TrainingSet; None for trainer or train_test."""
    found = {split for word in _words(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def without_split(name: str) -> list[str]:
    """The words that the splits of one data set share, such as `seg` in seg_train."""
    return [word for word in _words(name) if not _split_of_word(word)]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _split_of_word(word: str) -> str | None:
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(word)), None)


class Labelled(TypedDict):
    """Fields of a Dataset."""

    path: Path
    labels: Integers
    classes: int
    label_offset: int


@dataclass(frozen=True)
class Request:
    path: Path
    split: str
    label_offset: int | None
    classes: int | None
    skip_bad: bool
    progress: Progress | None
    allow_one_class: bool

    def choose_split(self, present: Collection[str]) -> str:
        if self.split in present:
            return self.split
        held_out = [name for name in present if name in HELD_OUT]
        if self.split in HELD_OUT and len(held_out) == 1:
            return held_out[0]
        raise UsageError(
            f"{self.path} has no {self.split} split, only {', '.join(sorted(present))}. "
            "Choose one with --split."
        )

    def label(self, stored: Integers, span: range, name: Callable[[int], object]) -> Labelled:
        """Number the labels from 0. `span` covers the stored labels of every split."""
        if not len(stored):
            raise UsageError(f"The {self.split} split of {self.path} has no usable examples.")
        offset = span.start if self.label_offset is None else self.label_offset
        if abs(offset) > MAX_CLASSES:
            raise UsageError(f"--label-offset must be within {MAX_CLASSES:,} of 0, not {offset}.")
        if self.classes is not None and not 1 <= self.classes <= MAX_CLASSES:
            raise UsageError(f"--classes must be from 1 to {MAX_CLASSES:,}, not {self.classes}.")
        classes = self.classes or max(span.stop - offset, 1)
        allowed = min(classes, MAX_CLASSES)
        outside = np.flatnonzero((stored < offset) | (stored >= offset + allowed))
        if len(outside):
            first = int(outside[0])
            raise UsageError(
                f"Label {stored[first]} of {name(first)} is outside {offset} to "
                f"{offset + allowed - 1}. Check --label-offset and --classes."
            )
        if classes > MAX_CLASSES:
            raise UsageError(f"The labels in {self.path} imply over {MAX_CLASSES:,} classes.")
        return Labelled(
            path=self.path, labels=stored - offset, classes=classes, label_offset=offset
        )
