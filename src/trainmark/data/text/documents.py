"""The documents in .txt, .jsonl and .parquet files, read in pieces of bounded size."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from trainmark.core.errors import UsageError, import_optional
from trainmark.data.dataset import MAX_ENCODED_BYTES

SUFFIXES = (".parquet", ".jsonl", ".txt")
PIECE_CHARACTERS = 2**16

_FIELDS = ("text", "content")
_PARQUET_ROWS = 256
# Tokenizers start a token at a lone space between words, so a cut there changes nothing.
_BEFORE_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


def pieces(file: Path) -> Iterator[str | None]:
    """None ends each document. Empty documents are left out."""
    read = {".txt": _plain, ".jsonl": _json_lines, ".parquet": _parquet}[file.suffix.lower()]
    try:
        for document in read(file):
            piece = None
            for piece in _cut_between_words(document):
                yield piece
            if piece:
                yield None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Convert it, as with iconv.") from None


def _cut_between_words(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > PIECE_CHARACTERS:
            words = _BEFORE_LAST_WORD.match(rest, start, start + PIECE_CHARACTERS)
            stop = words.end() if words else start + PIECE_CHARACTERS
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if rest:
        yield rest


def _plain(file: Path) -> Iterator[Iterable[str]]:
    with file.open(encoding="utf-8-sig") as text:
        yield iter(partial(text.read, PIECE_CHARACTERS), "")


def _json_lines(file: Path) -> Iterator[Iterable[str]]:
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(iter(partial(lines.readline, MAX_ENCODED_BYTES), ""), 1):
            where = f"Line {number:,} of {file}"
            if len(line) == MAX_ENCODED_BYTES:
                raise UsageError(f"{where} is over {MAX_ENCODED_BYTES // 2**20} MiB long.")
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{where} is not JSON: {getattr(error, 'msg', error)}.") from None
            if not isinstance(record, dict):
                raise UsageError(f'{where} must be an object such as {{"text": "..."}}.')
            yield [_text(record[_field(record, where)], where)]


def _parquet(file: Path) -> Iterator[Iterable[str]]:
    arrow = import_optional("pyarrow", "Reading .parquet")
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            column = _field(table.schema_arrow.names, str(file))
            for rows in table.iter_batches(_PARQUET_ROWS, columns=[column]):
                yield from ([_text(value, str(file))] for value in rows.column(0).to_pylist())
    except arrow.ArrowException as error:
        raise UsageError(f"Cannot read {file} as Parquet: {str(error).rstrip('.')}.") from None


def _field(names: Collection[str], where: str) -> str:
    for wanted in _FIELDS:
        for name in names:
            if name.lower() == wanted:
                return name
    own = ", ".join(list(names)[:10]) or "none"
    raise UsageError(f"{where} has no field named {' or '.join(_FIELDS)}. It has: {own}.")


def _text(value: object, where: str) -> str:
    if not isinstance(value, str | None):
        raise UsageError(f"{where} has a value of type {type(value).__name__} as its text.")
    return (value or "").encode(errors="replace").decode()  # JSON can hold half a surrogate pair
