"""Lines between a launcher and an agent. It needs nothing of trainmark, so that it can go first.

The agent sends events, and questions, which have an `ask`. The launcher sends one JSON line in
answer to each question, and blank lines as heartbeats. A login profile may print into the agent's
output at any time, so the agent's lines are marked, and cut into pieces that a pipe keeps whole.
"""

import io
import json
import os
import select
from collections.abc import Iterable, Iterator
from typing import Any

HEARTBEAT_SECONDS = 5.0
HEARTBEAT_LIMIT = 30.0

GOODBYE = json.dumps({"ask": "goodbye"})  # an agent's last line, which gets no answer
NO_PYTHON = "There is no Python 3.10 or newer on its PATH. --python can name one."

_MARK, _MORE, _LAST = b"\x1etrainmark", b"+", b"."
_PIECE = select.PIPE_BUF - len(_MARK + _LAST + b"\n")


class Channel(io.StringIO):
    """Takes one whole line in each write."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def write(self, line: str) -> int:
        data = line.rstrip("\n").encode()
        for start in range(0, len(data), _PIECE):
            kind = _MORE if start + _PIECE < len(data) else _LAST
            piece = _MARK + kind + data[start : start + _PIECE] + b"\n"
            while piece:
                piece = piece[os.write(self._descriptor, piece) :]
        return len(line)


def marked_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    """What was written to a Channel, and nothing else."""
    pieces = []
    for line in lines:
        piece = line.rpartition(_MARK)[2]
        if len(piece) < len(line) and piece.endswith(b"\n"):  # a kill can cut the last one short
            pieces.append(piece[1:-1])
            if piece.startswith(_LAST):
                yield b"".join(pieces)
                pieces.clear()


def read_answer() -> Any:
    """Raises EOFError once the launcher has gone, and TimeoutError if it is silent."""
    chunks: list[bytes] = []
    while not (chunks and chunks[-1].endswith(b"\n")):
        if not select.select([0], [], [], HEARTBEAT_LIMIT)[0]:
            raise TimeoutError(f"The launcher was silent for {HEARTBEAT_LIMIT:g} s.")
        if not (chunk := os.read(0, 2**20)):
            raise EOFError
        if chunks or chunk.strip():
            chunks.append(chunk)
    return json.loads(b"".join(chunks))


def ask(channel: Channel, what: str, **details: Any) -> Any:
    channel.write(json.dumps({"ask": what, **details}))
    return read_answer()
