"""What the user asked for, and the rules on splits and labels that all formats share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data.dataset import Integers
from trainmark.data.formats.splits import HELD_OUT
from trainmark.data.progress import Progress

MAX_CLASSES = 1_000_000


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
