"""Where each record lies and what its label is, found without reading the images."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from trainmark.core.files import lock, remove_partials, replacing
from trainmark.core.paths import cache_dir
from trainmark.data.dataset import Integers
from trainmark.data.records.codec import (
    FRAME_BYTES,
    HEADER,
    payload_length,
    peek_label,
    read_example,
)
from trainmark.data.storage import (
    Progress,
    ProgressCounter,
    digest,
    fingerprint,
    on_os_error,
    open_fd,
)
from trainmark.data.threads import parallel_map

_VERSION = 1
_MARGIN = 1024  # the small features lie before or after the image, so near a record's ends
_THREADS = 8  # these wait for storage, not for a core


class Index(NamedTuple):
    records: Integers  # rows of shard, offset, length, stored label
    faults: list[tuple[str, str]]  # where, and what is wrong


def index_shards(shards: list[Path], progress: Progress | None) -> Index:
    """Scan the shards, or recall the scan if they have not changed since."""
    state = fingerprint(shards, shards[0].parent)
    counter = ProgressCounter(progress, "Indexing TFRecords", len(shards))
    with on_os_error("index TFRecords (TRAINMARK_CACHE chooses where the index is kept)"):
        path = cache_dir() / f"tfrecords-{digest(_VERSION, shards[0].resolve())}.npz"
        with lock(path.with_suffix(".lock"), waiting=lambda: counter.add(0)):
            if index := _recall(path, state):
                counter.add(len(shards))
                return index
            remove_partials(path.parent, path.name)
            parts = []
            for part in parallel_map(lambda shard: _scan(*shard), enumerate(shards), _THREADS):
                parts.append(part)
                counter.add()
            records = np.concatenate([rows for rows, _ in parts])
            errors = [error for _, found in parts for error in found]
            faults = [(where, str(error)) for where, error in errors]
            # Damage lasts, but a failure of the storage may pass.
            if not any(isinstance(error, OSError) for _, error in errors):
                with replacing(path) as partial, partial.open("wb") as file:
                    np.savez(file, state=state, records=records, faults=np.array(faults, str))
    return Index(records, faults)


def _recall(path: Path, state: str) -> Index | None:
    with (
        suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
        path.open("rb") as file,
        np.load(file) as stored,
    ):
        if stored["state"] == state:
            return Index(stored["records"], list(map(tuple, stored["faults"].tolist())))
    return None


def _scan(number: int, path: Path) -> tuple[Integers, list[tuple[str, Exception]]]:
    peeked: list[tuple[int, int, int | None]] = []
    faults: list[tuple[str, Exception]] = []
    try:
        _walk(path, peeked)
    except (OSError, ValueError) as error:
        end = peeked[-1][0] + peeked[-1][1] + FRAME_BYTES if peeked else 0
        faults.append((f"{path} (from byte {end} on)", error))

    def verified_label(offset: int, length: int) -> int | None:
        try:
            return read_example(str(path), offset, length)[1]
        except (OSError, ValueError) as error:
            faults.append((f"{path} (the record at byte {offset})", error))
            return None

    labels = {
        (offset, length): verified_label(offset, length) if label is None else label
        for offset, length, label in peeked
    }
    # The extreme labels decide the class numbering, so damage must not be what made them extreme.
    for from_the_top in (False, True):
        known = [(label, place) for place, label in labels.items() if label is not None]
        for label, place in sorted(known, reverse=from_the_top):
            labels[place] = verified_label(*place)
            if labels[place] == label:
                break
    rows = [(number, *place, label) for place, label in labels.items() if label is not None]
    return np.array(rows, np.int64).reshape(-1, 4), faults


def _walk(path: Path, peeked: list[tuple[int, int, int | None]]) -> None:
    """Note each record's offset, length and apparent label, with one small read for each."""
    with open_fd(path) as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would fetch the images
        size = os.fstat(file).st_size
        if not size:
            raise ValueError("the file is empty")
        offset, head = 0, os.pread(file, _MARGIN, 0)
        while offset < size:
            length = payload_length(head)
            end = offset + length + FRAME_BYTES
            if end > size:
                raise ValueError("the file is cut short")
            tail = min(_MARGIN, length)
            seam = os.pread(file, tail + _MARGIN, end - tail)
            label = peek_label(head[HEADER.size : HEADER.size + length])
            peeked.append((offset, length, peek_label(seam[:tail]) if label is None else label))
            offset, head = end, seam[tail:]
