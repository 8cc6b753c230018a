"""Which files make up a split of text, and that split as one row of tokens."""

import bisect
import dataclasses
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.dataset import Dataset, Integers
from trainmark.data.formats.request import HELD_OUT, SPLITS, Request, split_of
from trainmark.data.storage import Progress, on_os_error, total_size
from trainmark.data.text import documents, token_files
from trainmark.data.text.token_files import TokenFile
from trainmark.data.text.tokenizer import CHOICES, Tokenizer, load_tokenizer

SUFFIXES = (*token_files.SUFFIXES, *documents.SUFFIXES)  # in order of priority
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 2**20  # of data that has no held-out split

_MAPPED_FILES = 128  # each takes a file descriptor


class Tokens:
    """Several files' tokens, end to end."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._files = [file for file in files if file.count]
        self._starts = [0, *itertools.accumulate(file.count for file in self._files)]
        self._map = functools.lru_cache(_MAPPED_FILES)(TokenFile.map)
        self.count = self._starts[-1]
        self.bytes_each = max(file.dtype.itemsize for file in files)

    def read(self, start: int, into: Integers) -> None:
        while len(into):
            index = bisect.bisect_right(self._starts, start) - 1
            part = self._map(self._files[index])[start - self._starts[index] :][: len(into)]
            into[: len(part)] = part
            start, into = start + len(part), into[len(part) :]


@dataclass(kw_only=True, eq=False, repr=False)
class TextDataset(Dataset):
    """`classes` is its vocabulary. It has examples once `in_sequences` has given it a length."""

    channels: int = 0
    files: list[Path]
    tokenizer: Tokenizer | None  # None for token files
    holds_out_tail: bool  # the training split and the held-out one share their files
    load: Callable[[], Tokens]  # lazy, so that a mistake in the options is refused first
    span: range = range(0)  # its part of those tokens
    sequence_length: int = 1
    sequences: int = 0

    @property
    def size(self) -> int:
        return self.sequences

    def in_sequences(self, length: int, *, training: bool) -> "TextDataset":
        """Training leaves out a last, shorter sequence."""
        span = range(self.load().count)
        notes = list(self.notes)
        if self.holds_out_tail and training and self.split != "train":
            raise UsageError(f"{self.path} has only a train split. Leave out --split.")
        if self.holds_out_tail:
            cut = len(span) - min(int(len(span) * HELD_OUT_SHARE), MAX_HELD_OUT)
            notes.append(
                f"The data has no held-out split, so its last {len(span) - cut:,} of "
                f"{len(span):,} tokens are held out, and never trained on."
            )
            span = span[:cut] if self.split == "train" else span[cut:]
        if len(span) < (needed := length + 1 if training else 2):
            raise UsageError(
                f"The {self.split} split of {self.path} has {len(span):,} tokens, and a sequence "
                f"needs {needed:,}. Give more text{', or lower --sequence-length' * training}."
            )
        count = len(range(0, len(span) - needed + 1, length))
        return dataclasses.replace(
            self, span=span, sequence_length=length, sequences=count, notes=notes
        )

    def vocabulary_for(self, own: int) -> int:
        """That of a model, grown if need be."""
        if own < self.classes:
            self.notes.append(
                f"The model's vocabulary grew from {own:,} to {self.classes:,} tokens, to fit "
                "the data."
            )
        return max(own, self.classes)


def find_files(path: Path) -> list[Path]:
    """Its text and token files, at any depth and in a fixed order."""
    if not path.is_dir():
        return [path] if path.is_file() and path.suffix.lower() in SUFFIXES else []
    found = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in found if file.suffix.lower() in SUFFIXES)


def open_text(
    path: Path,
    split: str = "train",
    *,
    tokenizer: str | None = None,
    default_tokenizer: str | None = None,
    progress: Progress | None = None,
) -> TextDataset:
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    found = find_files(path)
    suffixes = documents.SUFFIXES if tokenizer else SUFFIXES
    kinds = {file.suffix.lower() for file in found}
    if not (suffix := next((each for each in suffixes if each in kinds), None)):
        raise UsageError(f"--tokenizer has no effect on {path}: it holds no text files.")
    splits = _by_split(path, [file for file in found if file.suffix.lower() == suffix])
    used = sorted(itertools.chain(*splits.values()))
    notes = []
    if left_out := sorted({*found} - {*used}):
        notes.append(
            f"Left out {len(left_out):,} file(s) of another type or of no split, such as "
            f"{left_out[0].relative_to(path)}."
        )
    if holds_out_tail := splits.keys() == {"train"}:
        splits["val"] = splits["train"]
    twin = {"val": "validation", "validation": "val"}.get(split, split)
    wanted = twin if split not in splits and twin in splits else split
    split = Request(path, wanted, None, None, False, None, False).choose_split(splits)
    files, encoder = splits[split], None
    if suffix in documents.SUFFIXES:
        if not (source := tokenizer or default_tokenizer):
            raise UsageError(f"{path} holds text, so it needs a tokenizer. {CHOICES}")
        encoder = load_tokenizer(source)
        vocabulary = encoder.vocabulary
    else:
        with on_os_error(f"read the tokens in {path}"):
            headers = [token_files.open_token_file(file) for file in used]
            vocabulary = token_files.vocabulary_of(headers, progress)
        if not all(each.states_its_type for each in headers):
            notes.append("The .bin files have no header, and are read as nanoGPT's 16-bit tokens.")

    @functools.cache
    def load() -> Tokens:
        with on_os_error(f"prepare the tokens of {path}"):
            if encoder:
                return Tokens([token_files.tokenized(files, encoder, progress)])
            return Tokens([token_files.open_token_file(file) for file in files])

    return TextDataset(
        path=path,
        format=suffix[1:],
        split=split,
        labels=np.empty(0, np.int64),
        classes=vocabulary,
        classes_found=vocabulary,
        label_offset=0,
        file_bytes=total_size(files),
        notes=notes,
        files=files,
        tokenizer=encoder,
        holds_out_tail=holds_out_tail,
        load=load,
    )


def _by_split(path: Path, files: list[Path]) -> dict[str, list[Path]]:
    """The outermost name that tells counts. Other files are for training, if no name says so."""
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        names = file.relative_to(path).parts
        splits[next(filter(None, map(split_of, names)), None)].append(file)
    splits["train"] = splits["train"] or splits[None]
    return {name: splits[name] for name in ("train", *HELD_OUT) if splits[name]}
