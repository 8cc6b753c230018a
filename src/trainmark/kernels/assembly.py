"""Numba's loops that generate HPCG's matrix, colour it, and store it for the kernels.

As generated, a row has 26 slots of a column and a value, and an unused slot's column is -1.
"""

from typing import Any

import numpy as np
from numba import njit, prange

_parallel = njit(parallel=True, cache=True)
_serial = njit(cache=True)

NEIGHBOURS = 26
LOWER, BOTH, UPPER = -1, 0, 1


@_serial
def _generate_line(z: Any, y: Any, places: Any, columns: Any, values: Any, b: Any) -> None:
    for x in range(places.shape[2] - 2):
        row, slot, total = places[z + 1, y + 1, x + 1], 0, float(NEIGHBOURS)
        for k in range(3):
            for j in range(3):
                for i in range(3):
                    column = places[z + k, y + j, x + i]
                    if column != row:
                        value = -1.0 if column >= 0 else 0.0
                        columns[row, slot], values[row, slot] = column, value
                        slot, total = slot + 1, total + value
        b[row] = total


@_parallel
def generate(places: Any, columns: Any, values: Any, b: Any) -> None:
    """`places` gives the column of each point of the box and of a shell around it."""
    nz, ny = places.shape[0] - 2, places.shape[1] - 2
    for line in prange(nz * ny):
        _generate_line(np.int64(line) // ny, np.int64(line) % ny, places, columns, values, b)


@_serial
def colour_blocks(columns: Any, blocks: Any) -> Any:
    """For each row, the first colour that no earlier neighbour of its block has."""
    colours = np.empty(len(columns), np.uint8)
    for block in range(len(blocks) - 1):
        first, end, taken, colour = blocks[block], blocks[block + 1], 0, 0
        for row in range(first, end):
            for slot in range(NEIGHBOURS):
                column = columns[row, slot]
                if 0 <= column < first:
                    taken |= 1 << int(np.int64(colours[column]))
        while taken >> colour & 1:
            colour += 1
        colours[first:end] = colour
    return colours


@_serial
def _belongs(side: int, row: Any, column: int, own_rows: int) -> bool:
    return side == BOTH or (side == UPPER) == (row < column < own_rows)


@_parallel
def count(columns: Any, rows: Any, position: Any, side: int, lengths: Any) -> None:
    """How many entries of each of `rows` lie on that side once columns move to `position`."""
    for row in prange(len(rows)):
        source, length = rows[row], 0
        for slot in range(NEIGHBOURS):
            column = columns[source, slot]
            if column >= 0:
                length += _belongs(side, np.int64(row), position[column], len(columns))
        lengths[row] = length


@_parallel
def store(
    generated: Any, rows: Any, position: Any, side: int, layout: Any, lanes: int, out: Any
) -> None:
    (columns, values), (colours, blocks), (offsets, out_columns, out_values) = (
        generated,
        layout,
        out,
    )
    # By colour, as the kernels go, since a page lies nearest to the thread that first writes it.
    for colour in range(len(colours) - 1):
        for block in prange(colours[colour], colours[colour + 1]):
            at = offsets[block]
            for row in range(blocks[block], blocks[block + 1]):
                source = rows[row]
                if lanes > 1:
                    at = offsets[block] + row - blocks[block]
                for slot in range(NEIGHBOURS):
                    column = columns[source, slot]
                    if column >= 0 and _belongs(side, row, position[column], len(columns)):
                        out_columns[at], out_values[at] = position[column], values[source, slot]
                        at += lanes
