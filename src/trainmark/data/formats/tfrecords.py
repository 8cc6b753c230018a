"""ImageNet-style TFRecord shards."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from trainmark.core.errors import UsageError
from trainmark.data.dataset import BadExampleError, ImageDataset, Integers
from trainmark.data.formats.request import SPLITS, Request, split_of
from trainmark.data.storage import total_size

DESCRIPTION = "ImageNet TFRecords (train-00000-of-01024)"

_SHARD = re.compile(r"([^.].*?)(?:\.tfrecords?)?-(\d+)-of-(\d+)(?:\.tfrecords?)?")


@dataclass(kw_only=True, eq=False, repr=False)
class RecordDataset(ImageDataset):
    shards: list[str]
    records: Integers  # rows of shard, offset, length, stored label

    def read(self, index: int) -> tuple[bytes, int]:
        from trainmark.data.records.codec import FRAME_BYTES, read_example

        shard, offset, length, indexed_label = self.records[index].tolist()
        image, label = read_example(self.shards[shard], offset, length)
        if label != indexed_label:
            raise ValueError("its label has changed since the data set was opened")
        return image, length + FRAME_BYTES

    def name(self, index: int) -> str:
        return _record_name(self.shards, self.records, index)

    def files(self) -> Iterator[str]:
        return iter(self.shards)


def find(root: Path) -> dict[str, list[Path]]:
    found, exact = defaultdict(list), defaultdict(list)
    for folder in (root, *sorted(path for path in root.iterdir() if split_of(path.name))):
        for path in sorted(folder.glob("*-of-*")):
            match = _SHARD.fullmatch(path.name)
            if match and (split := split_of(match[1]) or "") in SPLITS:
                found[split].append(path)
                if match[1] == split and (folder == root or folder.name in SPLITS):
                    exact[split].append(path)
    return found | exact  # train-00000 wins over train_extra-00000


def load(request: Request, found: dict[str, list[Path]]) -> RecordDataset:
    from trainmark.data.records.index import index_shards

    split = request.choose_split(found)
    missing, first_missing = _missing_shards(found[split])
    if missing and not request.skip_bad:
        raise BadExampleError(str(first_missing), f"this shard is missing ({missing} in all)")
    # Every split has a say in the numbering, as any one may lack the first or last class.
    indexes = {name: index_shards(shards, request.progress) for name, shards in found.items()}
    records, faults = indexes[split]
    if faults and not request.skip_bad:
        raise BadExampleError(*faults[0])
    everywhere = np.concatenate([index.records[:, 3] for index in indexes.values()])
    span = range(int(everywhere.min(initial=1) > 0), int(everywhere.max(initial=0)) + 1)
    distinct = len(np.unique(everywhere))
    if len(records) and distinct == 1 and not request.allow_one_class:
        raise UsageError(
            f"{request.path} has only one class: every record has the label {everywhere[0]}."
        )
    # Training learns either numbering, but a checkpoint from other shards knows only one.
    fits_both = span.start == 1 and span.stop <= (request.classes or 0)
    if fits_both and request.label_offset is None and "train" not in found:
        raise UsageError(
            f"The labels in {request.path} run from {everywhere.min()} to {everywhere.max()}, so "
            f"the {request.classes} classes could count from 0 or 1. Pass --label-offset 0 or 1."
        )
    shards = [str(shard) for shard in found[split]]
    return RecordDataset(
        format="tfrecords",
        split=split,
        shards=shards,
        records=records,
        classes_found=distinct,
        file_bytes=total_size(shards),
        skipped=missing + len(faults),
        **request.label(records[:, 3], span, lambda index: _record_name(shards, records, index)),
    )


def _record_name(shards: list[str], records: Integers, index: int) -> str:
    return f"{shards[records[index, 0]]} (the record at byte {records[index, 1]})"


def _missing_shards(shards: list[Path]) -> tuple[int, Path]:
    """How many are missing, and the first name that is free."""
    matches = [match for shard in shards if (match := _SHARD.fullmatch(shard.name))]
    first, total = matches[0], int(matches[0][3])
    numbers = {int(match[2]) for match in matches}
    base = int(total in numbers)  # some writers count from 1
    seen = set()
    for shard, match in zip(shards, matches, strict=True):
        number = int(match[2])
        alike = match[1] == first[1] and int(match[3]) == total
        if not alike or number in seen or not base <= number < base + total:
            raise UsageError(f"{shards[0]} and {shard} are not shards of one set.")
        seen.add(number)
    absent = str(next(number for number in count(base) if number not in numbers))
    name = (
        first.string[: first.start(2)] + absent.zfill(len(first[2])) + first.string[first.end(2) :]
    )
    return total - len(numbers), shards[0].with_name(name)
