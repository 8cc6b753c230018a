"""Bytes, cut anywhere, become batches of whole plain lines."""

import re
from collections.abc import Iterator

BATCH_BYTES = 1 << 18
LONGEST_LINE = 1 << 12  # of an endless line, this much of its end is always read in one piece

_RETURN_ENDS_LINE = bytes.maketrans(b"\r", b"\n")
_CONTROL_CODES = bytes(set(range(32)) - set(b"\t\n\r\x1b")) + b"\x7f"
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\([A-Z0-9]|)")


class Batches:
    """Cuts at places that depend on the content alone, so that chunking cannot change a sum."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> Iterator[str]:
        for start in range(0, len(chunk), BATCH_BYTES):
            piece = chunk[start : start + BATCH_BYTES]
            self._pending += piece.translate(_RETURN_ENDS_LINE, _CONTROL_CODES)
            while len(self._pending) >= BATCH_BYTES:
                if end := self._pending.rfind(b"\n", 0, BATCH_BYTES) + 1:
                    yield self._take(end)
                else:
                    del self._pending[: BATCH_BYTES - LONGEST_LINE]

    def rest(self) -> str:
        return self._take(len(self._pending))

    def _take(self, count: int) -> str:
        text = self._pending[:count].decode("utf-8", "ignore").replace("\N{NO-BREAK SPACE}", " ")
        del self._pending[:count]
        return _ESCAPES.sub("", text) if "\x1b" in text else text
