"""MNIST's IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data.dataset import ArrayDataset, Pixels
from trainmark.data.formats.request import Request
from trainmark.data.storage import total_size

DESCRIPTION = "MNIST (train-images-idx3-ubyte)"
MAX_EXAMPLES = 1_000_000

_SIDE = 28
_UNSIGNED_BYTES = 0x800
_PREFIXES = {"train": "train", "test": "t10k"}
_SUBFOLDERS = ("", "raw", "MNIST/raw")  # the last two are torchvision's


_Splits = dict[str, tuple[Path | None, Path | None]]  # images and labels


def find(root: Path) -> _Splits:
    for folder in (root / name for name in _SUBFOLDERS):
        files = {
            split: (
                _spelled(folder, f"{prefix}-images", 3),
                _spelled(folder, f"{prefix}-labels", 1),
            )
            for split, prefix in _PREFIXES.items()
        }
        if present := {split: pair for split, pair in files.items() if any(pair)}:
            return present
    return {}


def load(request: Request, files: _Splits) -> ArrayDataset:
    split = request.choose_split(files)
    image_file, label_file = files[split]
    if not image_file or not label_file:
        missing = f"{_PREFIXES[split]}-{'labels-idx1' if image_file else 'images-idx3'}-ubyte"
        raise UsageError(f"{missing} is missing beside {image_file or label_file}.")
    images, labels = _read(image_file, (_SIDE, _SIDE)), _read(label_file, ())
    if len(images) != len(labels):
        raise UsageError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels."
        )
    return ArrayDataset(
        format="mnist",
        split=split,
        channels=1,
        image_size=_SIDE,
        images=images[..., np.newaxis],
        mirrorable=False,
        classes_found=10,
        file_bytes=total_size([image_file, label_file]),
        **request.label(labels.astype(np.int64), range(10), lambda _: label_file),
    )


def _spelled(folder: Path, stem: str, rank: int) -> Path | None:
    names = (f"{stem}{joint}idx{rank}-ubyte{end}" for end in ("", ".gz") for joint in "-.")
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read(path: Path, item_shape: tuple[int, ...]) -> Pixels:
    header = struct.Struct(f">{2 + len(item_shape)}I")
    with path.open("rb") as raw:
        # Browsers unpack downloads and keep the name, so the name proves nothing.
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            magic, count, *shape = header.unpack(stream.read(header.size))
            if magic != _UNSIGNED_BYTES + 1 + len(item_shape):
                raise ValueError("it does not start with the right IDX header")
            if tuple(shape) != item_shape:
                raise ValueError(f"its images measure {shape}, not {_SIDE} by {_SIDE}")
            if count > MAX_EXAMPLES:
                raise ValueError(f"it claims {count:,} examples; the limit is {MAX_EXAMPLES:,}")
            size = count * math.prod(shape)
            content = stream.read(size + 1)  # reading past the end also checks gzip's checksum
            if len(content) != size:
                raise ValueError(f"its length does not fit the {count:,} examples that it claims")
        except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
            raise UsageError(f"{path} is damaged or is not MNIST: {error}.") from error
    return np.frombuffer(content, np.uint8).reshape(count, *shape)
