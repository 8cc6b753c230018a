"""Lists and ranges of sizes, each of which is one point of a sweep."""

from trainmark.core.options import as_items
from trainmark.core.reduction_spec import parse_count

RANGE_FACTOR = 4
MAX_POINTS = 1024
NOTATION = f"4M, 1k,1M, 1k:64M in steps of ×{RANGE_FACTOR}, or 64M:1G:64M in steps of 64M"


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
