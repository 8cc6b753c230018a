"""Lines between a launcher and an agent. It needs nothing of trainmark, so that it can go first.

The agent sends events, and questions, which have an `ask`. The launcher sends one JSON line in
answer to each question, blank lines as heartbeats, and COMMANDS. A login profile may print into the
agent's output at any time, so its lines are marked, and cut into pieces that a pipe keeps whole.
"""

import io
import json
import os
import select
from collections.abc import Iterable, Iterator
from typing import Any

COMMANDS = PAUSE, RESUME, INTERRUPT, TERMINATE, KILL = "pause", "resume", "int", "term", "kill"
GOODBYE = json.dumps({"ask": "goodbye"})  # an agent's last line, which gets no answer
NO_PYTHON_STATUS = 86  # of the bootstrap script; no shell or container engine uses it
NO_PYTHON = "There is no Python 3.10 or newer on its PATH. --python can name one."

_MARK, _MORE, _LAST = b"\x1etrainmark", b"+", b"."
_PIECE = select.PIPE_BUF - len(_MARK + _LAST + b"\n")

_unread = bytearray()


class Channel(io.StringIO):
    """Takes one whole line in each write. It drops what nobody reads, so that work can go on."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self.may_drop = False  # on a cut link, a write would wait for as long as TCP tries

    def write(self, line: str) -> int:
        data = line.rstrip("\n").encode()
        for start in range(0, len(data), _PIECE):
            kind = _MORE if start + _PIECE < len(data) else _LAST
            piece = _MARK + kind + data[start : start + _PIECE] + b"\n"
            while piece:
                if select.select([], [self._descriptor], [], 0 if self.may_drop else 1)[1]:
                    try:
                        piece = piece[os.write(self._descriptor, piece) :]
                    except ConnectionError:
                        return len(line)
                elif self.may_drop:
                    return len(line)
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


def read_line() -> str:
    """Raises EOFError once the launcher has gone."""
    while (end := _unread.find(b"\n")) < 0:
        if not (chunk := os.read(0, 2**20)):
            raise EOFError
        _unread.extend(chunk)
    line = _unread[:end].decode().strip()
    del _unread[: end + 1]
    return line


def ask(channel: Channel, what: str, **details: Any) -> Any:
    """Before any work starts. There is no time limit, since the launcher may be paused."""
    channel.write(json.dumps({"ask": what, **details}))
    while (line := read_line()) in ("", *COMMANDS):
        pass
    return json.loads(line)
