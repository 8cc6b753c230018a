"""How ranks are laid out in a grid."""

import math


def process_grid(ranks: int, dimensions: int) -> tuple[int, ...]:
    """The factors of `ranks` that are most nearly equal, the largest first."""
    if dimensions == 1:
        return (ranks,)
    smallest = (side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
    grids = [(*process_grid(ranks // side, dimensions - 1), side) for side in smallest]
    return tuple(sorted(min(grids, key=sum), reverse=True))
