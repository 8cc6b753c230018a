"""Lists and ranges of sizes, each of which is one point of a sweep."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

from trainmark.spec.options import as_items

ALGORITHMS = ("nccl", "collective", "xring", "pscpu", "psgpu")
GPU_ALGORITHMS = ("nccl", "psgpu")
MAX_SHARDS = 1024

Span = int | str

_SPAN = re.compile(
    r"(?P<steps>\d{1,15})\s*(steps?)?|(?P<epochs>(\d{0,15}\.)?\d{1,25})\s*(epochs?|ep)", re.I
)

RANGE_FACTOR = 4
MAX_POINTS = 1024
NOTATION = f"4M, 1k,1M, 1k:64M in steps of ×{RANGE_FACTOR}, or 64M:1G:64M in steps of 64M"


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


def parse_span(value: object) -> Span:
    match = _SPAN.fullmatch(str(value).strip())
    if not match or float(match["steps"] or match["epochs"]) == 0:
        raise ValueError(f"expected steps (500) or epochs (2.5epochs) above 0, not {value!r}.")
    return int(match["steps"]) if match["steps"] else f"{match['epochs']}epochs"


def parse_spans(value: object) -> tuple[Span, ...]:
    return tuple(parse_span(part) for item in as_items(value) for part in str(item).split(","))


def span_steps(span: Span, steps_per_epoch: float) -> float:
    """Not rounded, so that a period of one epoch does not drift over many."""
    if isinstance(span, int):
        return span
    return float(span.removesuffix("epochs")) * steps_per_epoch


def whole_steps(steps: float) -> int:
    """Round up, but not because of a float's last digit."""
    return max(1, math.ceil(round(steps, 6)))


def process_grid(ranks: int, dimensions: int) -> tuple[int, ...]:
    """The factors of `ranks` that are most nearly equal, the largest first."""
    if dimensions == 1:
        return (ranks,)
    smallest = (side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
    grids = [(*process_grid(ranks // side, dimensions - 1), side) for side in smallest]
    return tuple(sorted(min(grids, key=sum), reverse=True))


def listed(value: object) -> list[str]:
    return [part for item in as_items(value) for part in str(item).split(",")]


def parse_sizes(value: object) -> tuple[int, ...]:
    sizes: list[int] = []
    for part in listed(value):
        sizes += _range(part)[: MAX_POINTS + 1]
        if len(sizes) > MAX_POINTS:
            raise ValueError(f"a sweep has at most {MAX_POINTS:,} sizes.")
    return tuple(sizes)


def parse_bytes(value: object, multiple: int) -> tuple[int, ...]:
    sizes = parse_sizes(value)
    if odd := next((size for size in sizes if size % multiple), None):
        raise ValueError(f"sizes are multiples of {multiple} bytes; not {odd}.")
    return sizes


def _range(text: str) -> list[int] | range:
    size, *rest = map(parse_count, text.split(":"))
    end = rest[0] if rest else size
    if size > end or len(rest) > 2:
        raise ValueError(f"a range rises, as FIRST:LAST or FIRST:LAST:STEP; not {text!r}.")
    if len(rest) == 2:
        return range(size, end + 1, rest[1])
    sizes = []
    while size < end:
        sizes.append(size)
        size *= RANGE_FACTOR
    return [*sizes, end]
