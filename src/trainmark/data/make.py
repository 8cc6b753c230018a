"""Write a data set of synthetic JPEG images, for people without ImageNet."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.formats.request import MAX_CLASSES
from trainmark.data.storage import Progress, ProgressCounter, on_os_error, require_space, staging
from trainmark.data.threads import parallel_map

_TYPICAL_BYTES = 115_000
_RECORDS_PER_SHARD = 1250  # as in ImageNet's 1,024 training shards

_Examples = Iterator[tuple[bytes, int]]


def make_dataset(
    path: str | Path,
    *,
    format: str,
    images: int,
    validation_images: int,
    classes: int,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Both formats get the same images and labels from the same seed."""
    if format not in _WRITERS:
        raise unknown_name("format", format, _WRITERS)
    if not 2 <= classes <= MAX_CLASSES:
        raise UsageError(f"--classes must be from 2 to {MAX_CLASSES:,}, not {classes}.")
    if images < classes:
        raise UsageError(f"--images ({images}) must be at least --classes ({classes}).")
    if validation_images < 0 or seed < 0:
        raise UsageError("--validation-images and --seed cannot be negative.")
    from trainmark.data.images.synthetic import synthetic_jpeg

    folder = Path(path).expanduser().absolute()
    total = images + validation_images
    counter = ProgressCounter(progress, "Making images", total)

    def examples(numbers: range) -> _Examples:
        draw = partial(synthetic_jpeg, seed, classes)
        for example in parallel_map(draw, numbers, min(os.cpu_count() or 1, 16)):
            counter.add()
            yield example

    with on_os_error(f"write to {folder}"):
        if folder.exists() and (entry := next(folder.iterdir(), None)):
            raise UsageError(f"{folder} is not empty (it has {entry.name}). Choose a new folder.")
        with staging(folder) as stage:
            require_space(folder, total * _TYPICAL_BYTES, f"A data set of {total:,} images")
            for split, numbers in (("train", range(images)), ("val", range(images, total))):
                _WRITERS[format](stage, split, examples(numbers), len(numbers))
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return {
        "path": str(folder),
        "format": format,
        "images": images,
        "validation_images": validation_images,
        "classes": classes,
        "bytes": size,
    }


def _write_folder(root: Path, split: str, examples: _Examples, count: int) -> None:
    for number, (jpeg, label) in enumerate(examples):
        folder = root / split / f"class{label:06d}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number:0{len(str(count))}d}.jpg").write_bytes(jpeg)


def _write_records(root: Path, split: str, examples: _Examples, count: int) -> None:
    from trainmark.data.records.codec import encode_example

    # Names, and labels from 1, as in ImageNet's own shards.
    prefix = "validation" if split == "val" else split
    records = (encode_example(jpeg, label + 1) for jpeg, label in examples)
    shards = -(-count // _RECORDS_PER_SHARD)
    for shard in range(shards):
        with (root / f"{prefix}-{shard:05d}-of-{shards:05d}").open("wb") as file:
            file.writelines(islice(records, _RECORDS_PER_SHARD))


_WRITERS = {"folder": _write_folder, "tfrecords": _write_records}
