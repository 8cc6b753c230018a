"""Text in which dozens of phrases are sought, and nearly all are absent."""

import functools

import numpy as np
from numpy.typing import NDArray


class Haystack:
    """One pass notes which pairs of bytes occur, and that rules most phrases out unsearched."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._has_pair = np.zeros(1 << 16, bool)
        self._has_pair[_pairs(text.encode())] = True

    def __contains__(self, phrase: str) -> bool:
        possible = any(self._has_pair[pairs].all() for pairs in _pairs_at_either_offset(phrase))
        return possible and phrase in self.text


def _pairs(data: bytes) -> NDArray[np.intp]:
    return np.frombuffer(data, np.uint16, len(data) // 2).astype(np.intp)


@functools.cache
def _pairs_at_either_offset(phrase: str) -> list[NDArray[np.intp]]:
    return [_pairs(phrase.encode()[offset:]) for offset in (0, 1)]
