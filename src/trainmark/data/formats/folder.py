"""Image files in one folder for each class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.data.dataset import MAX_ENCODED_BYTES, Integers, PhotoDataset
from trainmark.data.formats.request import SPLITS, Request
from trainmark.data.progress import Tally
from trainmark.data.storage import descriptor

DESCRIPTION = "image folders (CLASS/x.jpg, or train/CLASS/x.jpg and val/CLASS/x.jpg)"

_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
_STRAY_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found")


@dataclass(kw_only=True, eq=False, repr=False)
class FolderDataset(PhotoDataset):
    folders: list[str]  # by class
    folder_of: Integers
    names: NDArray[np.bytes_]  # a fraction of the memory of a million strings

    def read(self, index: int) -> tuple[bytes, int]:
        with descriptor(self.name(index)) as file:
            size = os.fstat(file).st_size
            if size > MAX_ENCODED_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_ENCODED_BYTES:,} bytes")
            return os.read(file, size), size

    def name(self, index: int) -> str:
        return f"{self.folders[self.folder_of[index]]}/{os.fsdecode(self.names[index])}"

    def files(self) -> Iterator[str]:
        return map(self.name, range(self.size))


class _Layout(NamedTuple):
    folders: dict[str, Path]  # of the splits that may be opened
    classes: dict[str, set[str]]  # of the splits that share their numbering


def find(root: Path) -> _Layout | None:
    if splits := _splits_under(root):
        return _Layout({name: root / name for name in splits}, splits)
    own = _classes(root)
    if not own:
        return None
    if own <= set(SPLITS):
        raise UsageError(f"The images in {root / min(own)} must be in a folder for each class.")
    # Given one split's own folder, number the classes as its parent would.
    named = root if root.name in SPLITS else root.resolve()
    splits = _splits_under(named.parent) if named.name in SPLITS else {}
    # Any folder may be called test; it is held out only beside a training split.
    if named.name in splits and (named.name != "test" or "train" in splits):
        return _Layout({named.name: root}, splits)
    return _Layout({"train": root}, {"train": own})


def load(request: Request, layout: _Layout) -> FolderDataset:
    split = request.choose_split(layout.folders)
    folder, splits = layout.folders[split], layout.classes
    training = splits.get("train")
    related = [found for found in splits.values() if not training or found & training]
    if splits[split] not in related:
        raise UsageError(f"{folder} has no class folder in common with the training split.")
    return _list_images(request, split, folder, sorted(set().union(*related)), splits[split])


def _list_images(
    request: Request, split: str, folder: Path, classes: list[str], present: set[str]
) -> FolderDataset:
    tally = Tally(request.progress, "Listing images", len(classes))
    folders = [str(folder / name) for name in classes]
    by_class = []
    for name, path in zip(classes, folders, strict=True):
        found = sorted(map(os.fsencode, _images(path))) if name in present else []
        by_class.append(np.array(found, np.bytes_))
        tally.add()
    stored = np.repeat(np.arange(len(classes), dtype=np.int64), [len(part) for part in by_class])
    return FolderDataset(
        format="folder",
        split=split,
        folders=folders,
        folder_of=stored,
        names=np.concatenate(by_class),
        **request.label(stored, range(len(classes)), lambda index: folders[stored[index]]),
    )


def _splits_under(root: Path) -> dict[str, set[str]]:
    """The classes of each split. A `train` with no folders in it may just be a class of vehicle."""
    found = {name: _classes(root / name) for name in SPLITS if (root / name).is_dir()}
    return {name: classes for name, classes in found.items() if classes}


def _classes(folder: Path) -> set[str]:
    return {
        entry.name
        for entry in folder.iterdir()
        if not entry.name.startswith(_STRAY_PREFIXES)
        and entry.is_dir()
        and any(_images(str(entry)))
    }


def _images(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths of the images at any depth."""
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(_STRAY_PREFIXES):
                continue
            if entry.is_dir():
                yield from _images(entry.path, f"{prefix}{name}/", (*above, real))
            # A broken link stays in, to be reported; a pipe would block its reader for ever.
            elif name.lower().endswith(_EXTENSIONS) and (
                entry.is_file() or not Path(entry.path).exists()
            ):
                yield prefix + name
