"""The Triton programs. Triton reads an annotation as an argument's type, so most have none."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from trainmark.kernels import interface

_CENTRE = tl.constexpr(interface.CENTRE)
_CARDINAL = tl.constexpr(interface.CARDINAL)
_DIAGONAL = tl.constexpr(interface.DIAGONAL)


@triton.jit
def _middle_and_sides(at, in_row, inside):
    mask = in_row & inside
    sides = tl.load(at - 1, mask=mask, other=0.0) + tl.load(at + 1, mask=mask, other=0.0)
    return tl.load(at, mask=in_row, other=0.0), sides


@triton.jit
def sweep(old, new, side, pitch, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """A strip, from the top down, so that each row is loaded once for the three that need it."""
    # Triton moves 16 bytes at once only where the address and the mask are both aligned. So strips
    # start at the border's column, and store zeros there and in the padding.
    columns = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    in_row, inside = columns < pitch, (columns >= 1) & (columns <= side)
    top = tl.program_id(1) * HEIGHT
    at = top.to(tl.int64) * pitch + columns
    above, above_sides = _middle_and_sides(old + at, in_row, inside)
    middle, sides = _middle_and_sides(old + at + pitch, in_row, inside)
    centre = tl.full([WIDTH], _CENTRE, middle.dtype)
    cardinal = tl.full([WIDTH], _CARDINAL, middle.dtype)
    diagonal = tl.full([WIDTH], _DIAGONAL, middle.dtype)
    for row in tl.static_range(HEIGHT):
        at += pitch
        mask = in_row & (top + row < side)
        below, below_sides = _middle_and_sides(old + at + pitch, mask, inside)
        total = centre * middle + cardinal * (above + below + sides)
        total += diagonal * (above_sides + below_sides)
        tl.store(new + at, tl.where(inside, total, 0.0), mask=mask)
        above, above_sides, middle, sides = middle, sides, below, below_sides


@triton.jit
def _rows_of(blocks, block, LANES: tl.constexpr):
    rows = tl.load(blocks + block) + tl.arange(0, LANES)
    return rows, rows < tl.load(blocks + block + 1)


@triton.jit
def _products(offsets, lengths, columns, values, x, block, rows, mask, LANES: tl.constexpr):
    """Each row's sum. Four entries at a time keep enough loads in flight."""
    at, end = tl.load(offsets + block), tl.load(offsets + block + 1)
    left = tl.load(lengths + rows, mask=mask, other=0).to(tl.int32)
    total = tl.zeros([LANES], tl.float64)
    while at < end:
        for k in tl.static_range(4):
            entry, present = at + k * LANES + tl.arange(0, LANES), left > k
            column = tl.load(columns + entry, mask=present, other=0)
            value = tl.load(values + entry, mask=present, other=0.0)
            total += value * tl.load(x + column, mask=present, other=0.0)
        at += 4 * LANES
        left -= 4
    return total


# fmt: off
@triton.jit(do_not_specialize=["first"])
def forward(
    first, blocks, diagonal,
    lower_offsets, lower_lengths, lower_columns, lower_values,
    offsets, lengths, columns, values,
    r, x, kept, FROM_ZERO: tl.constexpr, LANES: tl.constexpr,
):
    block = first + tl.program_id(0)
    rows, mask = _rows_of(blocks, block, LANES)
    total = tl.load(r + rows, mask=mask, other=0.0) - _products(
        lower_offsets, lower_lengths, lower_columns, lower_values, x, block, rows, mask, LANES
    )
    tl.store(kept + rows, total, mask=mask)
    if not FROM_ZERO:
        total -= _products(offsets, lengths, columns, values, x, block, rows, mask, LANES)
    tl.store(x + rows, total / tl.load(diagonal + rows, mask=mask, other=1.0), mask=mask)


@triton.jit(do_not_specialize=["first"])
def backward(
    first, blocks, diagonal, offsets, lengths, columns, values, x, kept, LANES: tl.constexpr
):
    block = first + tl.program_id(0)
    rows, mask = _rows_of(blocks, block, LANES)
    total = tl.load(kept + rows, mask=mask, other=0.0)
    total -= _products(offsets, lengths, columns, values, x, block, rows, mask, LANES)
    tl.store(x + rows, total / tl.load(diagonal + rows, mask=mask, other=1.0), mask=mask)


@triton.jit
def multiply(
    blocks, diagonal,
    lower_offsets, lower_lengths, lower_columns, lower_values,
    offsets, lengths, columns, values,
    x, out, LANES: tl.constexpr,
):
    block = tl.program_id(0)
    rows, mask = _rows_of(blocks, block, LANES)
    total = tl.load(diagonal + rows, mask=mask, other=0.0) * tl.load(x + rows, mask=mask, other=0.0)
    total += _products(
        lower_offsets, lower_lengths, lower_columns, lower_values, x, block, rows, mask, LANES
    )
    total += _products(offsets, lengths, columns, values, x, block, rows, mask, LANES)
    tl.store(out + rows, total, mask=mask)
# fmt: on


@triton.jit
def restrict(
    blocks, diagonal, offsets, lengths, columns, values, at, r, x, out, LANES: tl.constexpr
):
    block = tl.program_id(0)
    rows, mask = _rows_of(blocks, block, LANES)
    fine = tl.load(at + rows, mask=mask, other=0)
    total = tl.load(r + fine) - tl.load(diagonal + fine) * tl.load(x + fine)
    total -= _products(offsets, lengths, columns, values, x, block, rows, mask, LANES)
    tl.store(out + rows, total, mask=mask)
