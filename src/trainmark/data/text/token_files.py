"""Files of token ids: the user's .npy and .bin files, and those that we make of text."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.core.files import lock, remove_partials, replacing
from trainmark.core.paths import cache_dir
from trainmark.data.formats.request import MAX_CLASSES
from trainmark.data.storage import Progress, ProgressCounter, digest, fingerprint, total_size
from trainmark.data.text.documents import pieces
from trainmark.data.text.tokenizer import Tokenizer

SUFFIXES = (".bin", ".npy")

_CACHE_VERSION = 1
_BLOCK = 2**22  # bytes to hash, or tokens to scan, at a time
_BATCH_CHARACTERS, _BATCH_PIECES = 2**21, 2**13  # which the tokenizer spreads over the cores
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLMC_MAGIC = range(20240101, 20250101)  # each of its kinds of file starts with a date
_SAVE_AS_NPY = "Save the tokens with numpy.save, which records their type."


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    @property
    def states_its_type(self) -> bool:
        return self.offset > 0

    def map(self) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.count).view(np.ndarray)


def open_token_file(path: Path) -> TokenFile:
    if path.suffix.lower() == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise UsageError(f"Cannot read {path} as an array of tokens: {error}.") from None
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise UsageError(
                f"{path} holds {array.dtype} of shape {array.shape}, but tokens must be one flat "
                "array of integers, without padding."
            )
        return TokenFile(path, array.dtype, array.offset, len(array))
    size = path.stat().st_size
    magic, version, count, fourth = [*np.fromfile(path, "<i4", 4).tolist(), *[-1] * 4][:4]
    if magic in _LLMC_MAGIC and 0 <= version < 2**8:
        if (magic, version) not in _LLMC_TYPES or fourth:
            raise UsageError(f"{path} has an llm.c header, but not that of a file of tokens.")
        dtype = np.dtype(_LLMC_TYPES[magic, version])
        if size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
            raise UsageError(f"{path} does not hold the {count:,} tokens that its header states.")
        return TokenFile(path, dtype, _LLMC_HEADER_BYTES, count)
    if size % 2:
        raise UsageError(f"{path} has an odd size, so it holds no 16-bit tokens. {_SAVE_AS_NPY}")
    return TokenFile(path, np.dtype("<u2"), 0, size // 2)


def vocabulary_of(files: Sequence[TokenFile], progress: Progress | None) -> int:
    """One more than the largest token."""

    def scan() -> int:
        counter = ProgressCounter(progress, "Checking the tokens", sum(f.count for f in files))
        return 1 + max((_largest_token(file, counter) for file in files if file.count), default=0)

    vocabulary: int = _remembered("vocabulary", [file.path for file in files], scan, progress)
    return vocabulary


def _largest_token(file: TokenFile, counter: ProgressCounter) -> int:
    tokens, lowest, even, odd = file.map(), MAX_CLASSES, 0, 0
    for start in range(0, file.count, _BLOCK):
        block = tokens[start : start + _BLOCK]
        lowest = min(lowest, int(block.min()))
        even, odd = max(even, int(block[::2].max())), max(odd, int(block[1::2].max(initial=0)))
        counter.add(len(block))
    # Wider tokens leave every second number near 0. Pairs of characters are never that small.
    is_wider, is_narrower = odd < min(even, MAX_CLASSES / 2**16), lowest >= 2**11
    if not file.states_its_type and (is_wider or is_narrower):
        width = "32 or 64" if is_wider else "8"
        raise UsageError(
            f"{file.path} seems to hold {width}-bit tokens, and a .bin file without a header must "
            f"hold 16-bit ones, as nanoGPT's do. {_SAVE_AS_NPY}"
        )
    if lowest < 0 or max(even, odd) >= MAX_CLASSES:
        token = lowest if lowest < 0 else max(even, odd)
        raise UsageError(f"{file.path} holds the token {token}, outside 0 to {MAX_CLASSES - 1:,}.")
    return max(even, odd)


def contents_digest(files: Sequence[Path], progress: Progress | None) -> str:
    def read() -> str:
        counter, digests = ProgressCounter(progress, "Reading the data", total_size(files)), []
        for file in files:
            state = hashlib.sha256(file.suffix.lower().encode())
            with file.open("rb") as stream:
                for block in iter(partial(stream.read, _BLOCK), b""):
                    state.update(block)
                    counter.add(len(block))
            digests.append(state.hexdigest())
        return digest(digests)

    return str(_remembered("digest", files, read, progress))


def tokenized(files: Sequence[Path], tokenizer: Tokenizer, progress: Progress | None) -> TokenFile:
    """All the documents in one cached file, each followed by the end-of-text token."""
    dtype = np.dtype("<u2" if tokenizer.vocabulary <= 2**16 else "<u4")

    def write(output: IO[bytes]) -> None:
        counter = ProgressCounter(progress, "Tokenizing", len(files))
        for batch in _batches_of_pieces(files, counter):
            encoded = iter(tokenizer.encode([piece for piece in batch if piece]))
            for piece in batch:
                tokens = next(encoded) if piece else [tokenizer.end_of_text]
                output.write(np.asarray(tokens, dtype).tobytes())
            counter.add(0)

    key = digest(_CACHE_VERSION, contents_digest(files, progress), tokenizer.digest)
    path = _cached(f"tokens-{key}.bin", files, write, progress)
    return TokenFile(path, dtype, 0, path.stat().st_size // dtype.itemsize)


def _batches_of_pieces(
    files: Sequence[Path], counter: ProgressCounter
) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    characters = 0
    for file in files:
        for piece in pieces(file):
            batch.append(piece)
            characters += len(piece or "")
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
                yield batch
                batch, characters = [], 0
        counter.add()
    yield batch


def _state_of(files: Sequence[Path]) -> str:
    return fingerprint(files, Path("/"))


def _remembered(
    what: str, files: Sequence[Path], compute: Callable[[], object], progress: Progress | None
) -> Any:
    """A fact that takes a pass over the files, kept until they change."""
    name = f"{what}-{digest(_CACHE_VERSION, _state_of(files))}.json"
    path = _cached(name, files, lambda file: file.write(json.dumps(compute()).encode()), progress)
    return json.loads(path.read_bytes())


def _cached(
    name: str,
    sources: Sequence[Path],
    write: Callable[[IO[bytes]], object],
    progress: Progress | None,
) -> Path:
    """One process writes it while the others wait. A killed one leaves nothing that is used."""
    path = cache_dir() / "text" / name
    path.parent.mkdir(exist_ok=True)
    if path.exists():
        return path
    waiting = ProgressCounter(progress, "Preparing the data", 1)
    with lock(path.with_suffix(".lock"), waiting=lambda: waiting.add(0)):
        if not path.exists():
            remove_partials(path.parent, name)
            before = _state_of(sources)
            with replacing(path) as unfinished, unfinished.open("wb") as file:
                write(file)
                if _state_of(sources) != before:
                    raise UsageError("The data changed while it was being read.")
    return path
