"""What the stencil and the solver need of a device, and the sparse format that they give it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

Array = Any  # NumPy's on the CPU, PyTorch's on a GPU

CENTRE, CARDINAL, DIAGONAL = 0.25, 0.15, 0.05  # the stencil's weights


class Entries(NamedTuple):
    """Some of a matrix's entries off the diagonal, by blocks of rows.

    With one lane, a block's rows follow each other. With more, each row has a lane, and a block
    holds every row's first entry, then every row's second.
    """

    offsets: Array  # of each block's first entry, and past the last
    lengths: Array  # of each row
    columns: Array
    values: Array


@dataclass(frozen=True)
class Matrix:
    """Rows go by colour, and the blocks of one colour do not touch each other."""

    colours: NDArray[Any]  # each colour's first block, and past the last; always on the host
    blocks: Array  # each block's first row, and past the last
    diagonal: Array
    lower: Entries  # also the columns of other ranks, which a sweep never changes
    upper: Entries


class Kernels(Protocol):
    lanes: int

    def zeros(self, count: int, dtype: str = "float64") -> Array: ...

    def upload(self, array: NDArray[Any]) -> Array: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def wait(self) -> None: ...

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        """The same work, as cheap to start as the device allows. It may be run once now."""

    def sweep(self, old: Array, new: Array, side: int) -> None:
        """One stencil update of the square of cells from (1, 1) to (side, side).

        It may clear the cells beside that square in `new`.
        """

    def clear(self, x: Array) -> None: ...

    def dot(self, x: Array, y: Array) -> float: ...

    def add_scaled(self, x: Array, factor: float, y: Array, out: Array) -> None:
        """out = x + factor · y."""

    def multiply(self, a: Matrix, x: Array, out: Array) -> None: ...

    def smooth(self, a: Matrix, r: Array, x: Array, kept: Array, from_zero: bool) -> None:
        """Symmetric Gauss-Seidel. `kept` carries r − Lx from the forward sweep to the backward.

        `from_zero` takes this rank's x to be zero, whatever it holds.
        """

    def restrict(
        self, a: Matrix, coarse: Matrix, rows: Entries, at: Array, r: Array, x: Array, out: Array
    ) -> None:
        """out = (r − Ax)[at]. `rows` are those rows of A, in the blocks of `coarse`."""

    def prolong(self, correction: Array, at: Array, x: Array) -> None:
        """x[at] += correction."""
