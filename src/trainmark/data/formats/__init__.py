"""Recognise a data set on disk and open one of its splits.

A format is a module with a `DESCRIPTION` and two functions. `find(folder)` looks at names only,
imports no decoder, and returns what it found, or something false. `load(request, found)` returns
the Dataset.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.dataset import Dataset
from trainmark.data.formats.request import SPLITS, Request
from trainmark.data.storage import Progress, on_os_error

FORMATS = (
    "trainmark.data.formats.mnist",
    "trainmark.data.formats.cifar10",
    "trainmark.data.formats.tfrecords",
)
# Tried only if no other matches: converted sets often keep their source images beside them.
LOOSEST_FORMAT = "trainmark.data.formats.folder"


class NoImagesError(UsageError):
    """No image format matches, so it may be text."""


def open_dataset(
    path: str | Path,
    split: str = "train",
    *,
    label_offset: int | None = None,
    classes: int | None = None,
    skip_bad: bool = False,
    allow_one_class: bool = False,
    progress: Progress | None = None,
) -> Dataset:
    """Count and label one split. Class numbers are the same for every split of a data set."""
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    folder = Path(path).expanduser().absolute()
    request = Request(folder, split, label_offset, classes, skip_bad, progress, allow_one_class)
    with on_os_error(f"read the data set in {folder}"):
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise NoImagesError(f"{folder} {problem}. --data takes the folder of a data set.")
        module, found = _recognise(folder)
        dataset: Dataset = module.load(request, found)
    return dataset


def _recognise(folder: Path) -> tuple[ModuleType, object]:
    for names in (FORMATS, (LOOSEST_FORMAT,)):
        modules = map(import_module, names)
        matches = [(module, found) for module in modules if (found := module.find(folder))]
        if len(matches) > 1:
            kinds = " and ".join(module.DESCRIPTION for module, _ in matches)
            raise UsageError(f"{folder} holds {kinds}. Give --data a folder with just one.")
        if matches:
            return matches[0]
    expected = "; ".join(import_module(name).DESCRIPTION for name in (*FORMATS, LOOSEST_FORMAT))
    raise NoImagesError(f"Found no data set in {folder}. Looked for: {expected}.")
