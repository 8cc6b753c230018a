"""Seeded damage, to bytes and to JSON documents."""

import copy
import math
import re

_WORDS = [
    *(b"\0", b"\n", b"\r", b" ", b"-", b".", b",", b":", b"#", b"e", b"\x1b[", b"\xff\xff\xff\x7f"),
    *("٣".encode(), "²".encode()),
]
_NUMBERS = b"0 1 -1 0.0 1e999 1e-999 1e-320 1e308 nan inf NaN Infinity null".split()
_NUMBERS += [b"9" * length for length in (15, 20, 400, 5000)]
_VALUES = [None, True, 0, -1, 0.5, 1e308, math.inf, math.nan, 10**400, "", "x", "\ud800"]
_VALUES += [[], [None], [[1]], {}, {"x": None}, {"x": {"y": 1}}]


def mutated(content, rng):
    """With one to three changes."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(content) + 1), rng.choice([1, 1, 4, 60])
        match rng.randrange(7):
            case 0 if at < len(content):
                content[at] ^= 1 << rng.randrange(8)
            case 1:
                del content[at : at + length]
            case 2:
                content[at:at] = content[at : at + length]
            case 3:
                content[at : at + rng.randrange(5)] = rng.choice(_WORDS)
            case 4:
                del content[at:]
            case _ if spans := [each.span() for each in re.finditer(rb"\d[\d.]*", content)]:
                content[slice(*rng.choice(spans))] = rng.choice(_NUMBERS)
    return bytes(content)


def reshaped(document, rng):
    """With one value, at any depth, gone or of another kind."""
    holder = document = copy.deepcopy(document)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.2:
            break
        holder = holder[key]
    holder[key] = copy.deepcopy(rng.choice(_VALUES))
    if rng.random() < 0.15:
        del holder[key]
    return document
