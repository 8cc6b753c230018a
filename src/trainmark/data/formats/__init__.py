"""Recognise a data set on disk and open one of its splits.

A format is a module with a `DESCRIPTION`, and a function `load(request)` that returns a Dataset,
or None if the folder is not in that format. It imports no decoder just to find that out.
"""

from importlib import import_module
from pathlib import Path

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.dataset import Dataset
from trainmark.data.formats.request import SPLITS, Request
from trainmark.data.progress import Progress
from trainmark.data.storage import explained

# Tried in this order; image folders are the loosest match.
FORMATS = (
    "trainmark.data.formats.mnist",
    "trainmark.data.formats.cifar10",
    "trainmark.data.formats.tfrecords",
    "trainmark.data.formats.folder",
)


def open_dataset(
    path: str | Path,
    split: str = "train",
    *,
    label_offset: int | None = None,
    classes: int | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Dataset:
    """Count and label one split. Class numbers are the same for every split of a data set."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    folder = Path(path).expanduser().absolute()
    request = Request(folder, split, label_offset, classes, skip_bad, progress)
    with explained(f"read the data set in {folder}"):
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {problem}. --data takes the folder of a data set.")
        for name in FORMATS:
            dataset: Dataset | None = import_module(name).load(request)
            if dataset is not None:
                return dataset
    expected = "; ".join(import_module(name).DESCRIPTION for name in FORMATS)
    raise UsageError(f"Found no data set in {folder}. Looked for: {expected}.")
