"""CIFAR-10's Python and binary batches."""

import io
import pickle
import pickletools
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data.dataset import MAX_ENCODED_BYTES, ArrayDataset, Integers, Pixels
from trainmark.data.formats.request import Request
from trainmark.data.storage import total_size

DESCRIPTION = "CIFAR-10 (data_batch_1 or data_batch_1.bin)"

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_SUBFOLDERS = ("", "cifar-10-batches-bin", "cifar-10-batches-py")


def find(root: Path) -> dict[str, list[Path]]:
    for folder, suffix in product(_SUBFOLDERS, (".bin", "")):
        files = {
            split: [root / folder / f"{name}{suffix}" for name in names]
            for split, names in _BATCHES.items()
        }
        if present := {
            split: paths for split, paths in files.items() if any(map(Path.is_file, paths))
        }:
            return present
    return {}


def load(request: Request, files: dict[str, list[Path]]) -> ArrayDataset:
    split = request.choose_split(files)
    batches: dict[Path, tuple[Pixels, Integers]] = {}
    for file in files[split]:
        try:
            batches[file] = _read(file)
        except UsageError:
            if not request.skip_bad or (file == files[split][-1] and not batches):
                raise
    planes = np.concatenate([pixels for pixels, _ in batches.values()]).reshape(-1, 3, _SIDE, _SIDE)
    labels = np.concatenate([labels for _, labels in batches.values()])
    sources = [file for file, (pixels, _) in batches.items() for _ in range(len(pixels))]
    return ArrayDataset(
        format="cifar10",
        split=split,
        image_size=_SIDE,
        images=np.stack([planes[:, channel] for channel in range(3)], axis=-1),
        mirrorable=True,
        classes_found=10,
        class_names=_class_names(files[split][0].parent),
        file_bytes=total_size(batches),
        skipped=len(files[split]) - len(batches),
        **request.label(labels, range(10), sources.__getitem__),
    )


def _class_names(folder: Path) -> list[str] | None:
    """None unless the archive's list of names is there and whole: no figure depends on it."""
    try:
        if (text := folder / "batches.meta.txt").is_file():
            names = text.read_text().split()
        else:
            names = _load_pickle((folder / "batches.meta").read_bytes())["label_names"]
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    except Exception:  # a damaged pickle can raise nearly anything
        return None
    return names if len(names) == 10 else None


def _read(path: Path) -> tuple[Pixels, Integers]:
    if not path.is_file():
        raise UsageError(f"{path} is missing.")
    try:
        if path.stat().st_size > MAX_ENCODED_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_ENCODED_BYTES:,} bytes")
        pixels, labels = (_unpack if path.suffix else _unpickle)(path.read_bytes())
        if not len(labels) or len(pixels) != len(labels) * _IMAGE_BYTES:
            raise ValueError("it does not hold one 32 by 32 colour image for each label")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(f"{path} is damaged or is not CIFAR-10: {error}.") from error
    return pixels.reshape(-1, _IMAGE_BYTES), labels


def _unpack(content: bytes) -> tuple[Pixels, Integers]:
    if len(content) % (1 + _IMAGE_BYTES):
        raise ValueError("it ends in the middle of an image")
    rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
    return rows[:, 1:].ravel(), rows[:, 0].astype(np.int64)


def _load_pickle(content: bytes) -> dict[str, Any]:
    # The unpickler allocates whatever a damaged length or memo number asks for; this does not.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError("it numbers more objects than it can hold")
    loaded = _InertUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: loaded[key] for key in loaded}


def _unpickle(content: bytes) -> tuple[Pixels, Integers]:
    batch = _load_pickle(content)
    labels = batch["labels"]
    if isinstance(labels, _Call):
        labels = labels.integers().tolist()
    if not all(isinstance(label, int) for label in labels):
        raise ValueError("its labels are not whole numbers")
    pixels = batch["data"].integers()
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (_IMAGE_BYTES,):
        raise ValueError(f"its data are not rows of {_IMAGE_BYTES} bytes")
    return pixels.ravel(), np.array(labels, np.int64)


class _Call:
    """Stands in for NumPy's constructors: it only notes what the pickle passes to them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def integers(self) -> "np.ndarray[Any, Any]":
        if self.state:
            _, shape, dtype, fortran, content = self.state
        else:  # protocol 5
            content, dtype, shape, order = self.arguments
            fortran = order == "F"
        if isinstance(content, str):  # written by Python 2
            content = content.encode("latin1")
        element = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
        if element.kind not in "iu":
            raise ValueError("it holds an array that is not of whole numbers")
        return np.frombuffer(content, element).reshape(shape, order="F" if fortran else "C")


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        from_numpy = module.partition(".")[0] == "numpy"
        if from_numpy and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Call
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes in protocol 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
