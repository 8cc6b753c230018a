"""Image files in one folder for each class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.data.dataset import MAX_ENCODED_BYTES, BadExampleError, ImageDataset, Integers
from trainmark.data.formats.folder_layout import (
    UNREADABLE,
    Layout,
    SplitFolder,
    check_classes_are_not_annotations,
    check_classes_are_not_copies,
    check_classes_are_not_splits,
    check_several_classes,
    format_names,
    image_folders,
    images_under,
    layout_of,
)
from trainmark.data.formats.request import Request
from trainmark.data.storage import ProgressCounter, open_fd, total_size

DESCRIPTION = "image folders (CLASS/x.jpg, or train/CLASS/x.jpg and val/CLASS/x.jpg)"
# Asking for the size of every file of ImageNet would take several times as long as listing them.
MAX_SIZED_FILES = 5000


@dataclass(kw_only=True, eq=False, repr=False)
class FolderDataset(ImageDataset):
    folders: list[str]  # by class
    folder_of: Integers
    names: NDArray[np.bytes_]  # a fraction of the memory of a million strings

    def read(self, index: int) -> tuple[bytes, int]:
        with open_fd(self.name(index)) as file:
            size = os.fstat(file).st_size
            if size > MAX_ENCODED_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_ENCODED_BYTES:,} bytes")
            return os.read(file, size), size

    def name(self, index: int) -> str:
        return f"{self.folders[self.folder_of[index]]}/{os.fsdecode(self.names[index])}"

    def files(self) -> Iterator[str]:
        return map(self.name, range(self.size))


def find(root: Path) -> set[str]:
    return image_folders(root)


def load(request: Request, names: set[str]) -> FolderDataset:
    layout = layout_of(request, names)
    chosen = _choose(request, layout.offered)
    classes = _numbered_classes(chosen, layout)
    present = chosen.classes if chosen.split == "train" else classes
    check_several_classes(chosen, present, request.allow_one_class)
    dataset = _list_images(request, chosen, classes, layout.has_splits)
    if layout.unused:
        dataset.notes.append(
            f"Not read, as no split has such a name: {format_names(layout.unused)}."
        )
    if not chosen.annotated and (loose := list(images_under(str(chosen.folder), deep=False))):
        dataset.notes.append(
            f"Left out {len(loose):,} image(s) in no class folder, such as {min(loose)}."
        )
    return dataset


def _choose(request: Request, offered: list[SplitFolder]) -> SplitFolder:
    labelled = {each.split for each in offered if each.classes}
    unlabelled = [each for each in offered if each.split not in labelled]
    wanted = [each for each in unlabelled if each.split == request.split]
    # `val` is also what a run asks for when any held-out split will do.
    if not labelled or (wanted and (request.split != "val" or labelled == {"train"})):
        folder = (wanted or unlabelled)[0].folder
        raise UsageError(f"The images in {folder} must be in a folder for each class.")
    split = request.choose_split(labelled)
    found = _folders_of(split, offered)
    if len(found) > 1:
        raise UsageError(
            f"{format_names([each.name for each in found])} in {request.path} could each be "
            f"the {split} split. "
            f"Rename one to {split}, or pass it alone, as in --data {found[0].folder}."
        )
    return found[0]


def _folders_of(split: str, folders: list[SplitFolder]) -> list[SplitFolder]:
    """`train` itself wins over train_extra."""
    found = [each for each in folders if each.split == split and each.classes]
    return [each for each in found if each.name == split] or found


def _numbered_classes(chosen: SplitFolder, layout: Layout) -> list[str]:
    folders = [
        each
        for split in {each.split for each in layout.numbered}
        for each in _folders_of(split, layout.numbered)
    ]
    training = {name for each in folders if each.split == "train" for name in each.classes}
    if training and not chosen.classes & training:
        raise UsageError(f"{chosen.folder} has no class folder in common with the training split.")
    spelled = {name.casefold(): name for name in training - chosen.classes}
    for name in sorted(chosen.classes - training):
        if trained := spelled.get(name.casefold()):
            raise UsageError(f"Rename {chosen.folder / name}: the training split has {trained}.")
    related = (each.classes for each in folders if not training or each.classes & training)
    return sorted(chosen.classes.union(*related))


def _list_images(
    request: Request, chosen: SplitFolder, classes: list[str], has_splits: bool
) -> FolderDataset:
    counter = ProgressCounter(request.progress, "Listing images", len(classes))
    folders = [str(chosen.folder / ("" if chosen.annotated else name)) for name in classes]
    by_class, subfolders, skipped = [], {}, 0
    for name, path in zip(classes, folders, strict=True):
        found = chosen.annotated.get(name) or (
            list(images_under(path)) if name in chosen.classes else []
        )
        readable = _readable(path, found, request.skip_bad)
        skipped += len(found) - len(readable)
        by_class.append(np.array(sorted(map(os.fsencode, readable)), np.bytes_))
        subfolders[name] = {file.rpartition("/")[0] for file in found}
        counter.add()
    within_split = replace(request, path=chosen.folder)
    check_classes_are_not_copies(within_split, subfolders)
    if not has_splits:
        check_classes_are_not_splits(request, subfolders)
    check_classes_are_not_annotations(within_split, subfolders)
    stored = np.repeat(np.arange(len(classes), dtype=np.int64), [len(part) for part in by_class])
    dataset = FolderDataset(
        format="folder",
        split=chosen.split,
        folders=folders,
        folder_of=stored,
        names=np.concatenate(by_class),
        file_bytes=0,
        classes_found=len(classes),
        class_names=classes,
        skipped=skipped,
        **request.label(stored, range(len(classes)), lambda index: folders[stored[index]]),
    )
    count = min(dataset.size, MAX_SIZED_FILES)
    sample = (dataset.name(at * dataset.size // count) for at in range(count))
    dataset.file_bytes = total_size(sample) * dataset.size // count
    return dataset


def _readable(folder: str, names: list[str], skip_bad: bool) -> list[str]:
    # One search of all the names costs a fraction of a test of each.
    text = "\0".join([*names, ""]).lower()
    if not any(f"{extension}\0" in text for extension in UNREADABLE):
        return names
    if skip_bad:
        return [name for name in names if not name.lower().endswith(UNREADABLE)]
    first = min(name for name in names if name.lower().endswith(UNREADABLE))
    raise BadExampleError(f"{folder}/{first}", "its format is not supported, unlike JPEG or PNG")
