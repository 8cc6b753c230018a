"""Orders of the rows in which Gauss-Seidel can run in parallel, from the matrix graph alone."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.kernels.assembly import colour_blocks

Indices = NDArray[Any]

_BLOCKS_PER_THREAD = (2, 3, 4, 6, 8, 12, 16)
_FEWEST_ROWS = 64  # in a block
_FEW_BLOCKS = 16
_BUSY_ENOUGH = 0.85


class Ordering(NamedTuple):
    rows: Indices  # as generated, in their new order
    blocks: Indices  # each block's first row, and past the last
    colours: Indices  # each colour's first block, and past the last


def natural(columns: Indices) -> Ordering:
    """The reference's order, which is one block."""
    return Ordering(np.arange(len(columns)), np.array([0, len(columns)]), np.arange(2))


def by_blocks(columns: Indices, threads: int) -> Ordering:
    """For a CPU: the fewest runs of rows that keep the threads busy, since each cut costs
    convergence."""
    count, most = len(columns), len(columns) // _FEWEST_ROWS
    if threads == 1 or most < 4:
        return natural(columns)
    tried = []
    for blocks in sorted({min(threads * each, most) for each in _BLOCKS_PER_THREAD}):
        starts = np.arange(blocks + 1) * count // blocks
        colour_of = _coloured(columns, starts)
        turns = np.ceil(np.bincount(colour_of[starts[:-1]]) / threads).sum()
        tried.append((blocks / (threads * turns), starts, colour_of))
        if tried[-1][0] >= _BUSY_ENOUGH:
            break
    _, starts, colour_of = max(tried, key=lambda each: each[0])
    of_blocks = colour_of[starts[:-1]]
    sizes = np.diff(starts)[np.argsort(of_blocks, kind="stable")]
    rows = np.argsort(colour_of, kind="stable")
    return Ordering(rows, starts_of(sizes), starts_of(np.bincount(of_blocks)))


def by_points(columns: Indices, lanes: int) -> Ordering:
    """For a GPU: no two rows of a colour touch, so a block's rows can all go at once."""
    colour_of = _coloured(columns, np.arange(len(columns) + 1))
    spans = pairwise(starts_of(np.bincount(colour_of)))
    blocks = [np.arange(first, end, lanes) for first, end in spans]
    return Ordering(
        np.argsort(colour_of, kind="stable"),
        np.concatenate([*blocks, [len(columns)]]),
        starts_of([len(each) for each in blocks]),
    )


def _coloured(columns: Indices, blocks: Indices) -> Indices:
    colour_of: Indices = colour_blocks(columns, blocks)
    # Thin blocks put every coarse point in the first colour. The backward sweep would end on
    # them, and leave the next level no residual to correct.
    return colour_of.max() - colour_of if len(blocks) > _FEW_BLOCKS else colour_of


def starts_of(sizes: Any) -> Indices:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
