"""Text in which dozens of phrases are sought, and nearly all are absent."""

import functools

import numpy as np
from numpy.typing import NDArray


class Haystack:
    """One pass notes which pairs of bytes occur, and that rules most phrases out unsearched."""

    def __init__(self, text: str) -> None:
        self.text = text
        has_pair = np.zeros(1 << 16, bool)
        has_pair[_pairs(text.encode())] = True
        self._has_pair = has_pair.tobytes().__getitem__

    def __contains__(self, phrase: str) -> bool:
        possible = any(all(map(self._has_pair, pairs)) for pairs in _pairs_at_either_offset(phrase))
        return possible and phrase in self.text


def _pairs(data: bytes) -> NDArray[np.intp]:
    return np.frombuffer(data, np.uint16, len(data) // 2).astype(np.intp)


@functools.cache
def _pairs_at_either_offset(phrase: str) -> list[list[int]]:
    return [_pairs(phrase.encode()[offset:]).tolist() for offset in (0, 1)]
