"""tf_cnn_benchmarks' notation for choosing an all-reduce by tensor size: `pscpu:2k:xring`."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

ALGORITHMS = ("nccl", "collective", "xring", "pscpu", "psgpu")
GPU_ALGORITHMS = ("nccl", "psgpu")
MAX_SHARDS = 1024


class SizeRange(NamedTuple):
    algorithm: str
    shards: int
    limit: float  # the most elements of a tensor in this range


def parse_count(text: str) -> int:
    """Digits, then k, M, G or T for a power of 1024."""
    match = re.fullmatch(r"([0-9]{1,18})([kmgt]?)", text.strip().lower())
    if not match or not int(match[1]):
        raise ValueError(f"expected a size above 0, such as 2048 or 2k, not {text!r}.")
    return int(match[1]) << 10 * " kmgt".index(match[2] or " ")


def parse_ranges(text: str) -> list[SizeRange]:
    parts = text.strip().lower().split(":")
    if len(parts) % 2 == 0:
        raise ValueError(f"{text!r} must end in an algorithm, as pscpu:2k:xring does.")
    limits = [*map(parse_count, parts[1::2]), math.inf]
    if any(after <= before for before, after in pairwise(limits)):
        raise ValueError(f"the sizes in {text!r} must rise.")
    ranges = []
    for part, limit in zip(parts[::2], limits, strict=True):
        match = re.fullmatch(r"([a-z]+)(?:#([0-9]{1,4}))?", part)
        if not match or match[1] not in ALGORITHMS or not 0 < int(match[2] or 1) <= MAX_SHARDS:
            raise ValueError(
                f"{part!r} is not one of {', '.join(ALGORITHMS)}, with #1 to #{MAX_SHARDS} if any."
            )
        ranges.append(SizeRange(match[1], int(match[2] or 1), limit))
    return ranges
