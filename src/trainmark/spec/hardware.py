"""The Specs of `trainmark run bandwidth`, `matmul`, `stencil2d` and `hpcg`."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.distributed import DistributedSpec
from trainmark.spec.notation import (
    NOTATION,
    listed,
    parse_bytes,
    parse_count,
    parse_sizes,
    process_grid,
)
from trainmark.spec.options import Bounds, option, options_of
from trainmark.spec.plan import Plan
from trainmark.spec.tf_cnn_options import ReductionOptions

_ITERATIONS = Bounds(at_least=1, at_most=100_000)
_STENCIL_SIDES = Bounds(at_least=2, at_most=500_000)
_LARGEST_FLOAT = {"fp32": 3.4e38, "fp64": 1.79e308}

NEEDS_TWO_RANKS = "`run allreduce` needs at least two ranks. Use --devices 2."

STENCIL_GROWTH = 1.05  # the sum of its weights
HPCG_LEVELS = 4
HPCG_MAX_ROWS = 2**30  # of a rank, whose column indices have 32 bits


@dataclass(frozen=True, kw_only=True)
class HardwareSpec(DistributedSpec):
    meaningless: ClassVar[tuple[str, ...]] = ("framework", "preset", "seed")

    def check_together(self) -> None:
        for each in options_of(type(self)):
            if each.key in self.meaningless and getattr(self, each.name) != each.default:
                raise UsageError(f"`run {self.benchmark}` has no {each.flag}.")

    def is_distributed(self, ranks: int) -> bool:
        return ranks > 1


@dataclass(frozen=True, kw_only=True)
class SweptSpec(HardwareSpec):
    """Gives one Result for each size."""

    records_largest_size: ClassVar[bool] = True

    if TYPE_CHECKING:  # each benchmark declares its own
        size: tuple[int, ...] = ()

    def check_together(self) -> None:
        if self.each_device and len(self.size) > 1:
            raise UsageError("--each-device takes one --size at a time.")
        if getattr(self, "iterations", None) and (self.steps or self.min_time is not None):
            raise UsageError("--iterations fixes the length, so drop --steps and --min-time.")

    @property
    def sweep_sizes(self) -> tuple[int, ...]:
        return self.size

    @property
    def is_sweep(self) -> bool:
        return len(self.size) > 1 or super().is_sweep


@dataclass(frozen=True, kw_only=True)
class BandwidthOptions:
    group: ClassVar[str] = "Copies"

    size: tuple[int, ...] = option(
        (),
        "work",
        f"Bytes in a rank's array: {NOTATION}. Default: well past the caches.",
        parse=partial(parse_bytes, multiple=8),
    )
    memory: Literal["pinned", "pageable"] | None = option(
        None, "work", "Type of host memory for GPU transfers. Default: both, pinned first."
    )
    iterations: int | None = option(
        None, "setting", "Number of timed iterations in each direction. Default: 30.", _ITERATIONS
    )


@dataclass(frozen=True, kw_only=True)
class BandwidthSpec(BandwidthOptions, SweptSpec):
    """Measure copies to, from, within and between GPUs, or STREAM on a CPU."""

    benchmark: ClassVar[str] = "bandwidth"

    def check_placement(self, plan: Plan) -> None:
        if self.memory and plan.device == "cpu":
            raise UsageError("--memory is for a GPU's transfers, and this run is on the CPU.")


@dataclass(frozen=True, kw_only=True)
class MatmulOptions:
    group: ClassVar[str] = "Matrices"

    size: tuple[int, ...] = option(
        (),
        "work",
        "Size of the square matrices, or a list such as 1k,4k. Default: search for the fastest "
        "size.",
        parse=parse_sizes,
    )
    precision: Literal["fp64", "fp32", "tf32", "bf16", "fp16"] | None = option(
        None,
        "work",
        "Data type of the matrices. Default: every training precision that the device supports.",
    )


@dataclass(frozen=True, kw_only=True)
class MatmulSpec(MatmulOptions, SweptSpec):
    """Measure peak FLOP/s with matrix multiplication. Training runs use it to compute MFU."""

    benchmark: ClassVar[str] = "matmul"


@dataclass(frozen=True, kw_only=True)
class StencilOptions:
    group: ClassVar[str] = "Stencil"

    size: tuple[int, ...] = option(
        (),
        "work",
        "Width of each rank's square grid, or a list such as 1024,4096. Default: 4096.",
        parse=parse_sizes,
    )
    sweeps: int = option(1000, "work", "Number of grid updates per pass.", Bounds(at_least=1))
    precision: Literal["fp32", "fp64"] | None = option(
        None, "work", "Data type of the grid. Default: both, with fp64 as the main result."
    )
    iterations: int | None = option(
        None, "setting", "Number of timed passes. Default: 5.", _ITERATIONS
    )


@dataclass(frozen=True, kw_only=True)
class Stencil2DSpec(StencilOptions, SweptSpec):
    """Measure SHOC's nine-point stencil, and check the grid."""

    benchmark: ClassVar[str] = "stencil2d"

    @property
    def sides(self) -> tuple[int, ...]:
        return self.size or (4096,)

    @property
    def precisions(self) -> tuple[str, ...]:
        return (self.precision,) if self.precision else ("fp64", "fp32")

    def check_together(self) -> None:
        for side in self.sides:
            _STENCIL_SIDES.check("--size", side)

    def check_placement(self, plan: Plan) -> None:
        # No cell starts above the count of all cells, and four are added before they are weighted.
        start, narrowest = 4 * max(self.sides) ** 2 * plan.worker_count, self.precisions[-1]
        most = int(math.log(_LARGEST_FLOAT[narrowest] / start, STENCIL_GROWTH))
        if self.sweeps > most:
            raise UsageError(
                f"--sweeps {self.sweeps} would overflow {narrowest}: values grow by up to 5% a "
                f"sweep, so this grid allows {most}. Raise --iterations for a longer run."
            )


def _parse_box(value: object) -> tuple[int, ...]:
    sides = tuple(map(parse_count, listed(value)))
    if len(sides) not in (0, 1, 3):
        raise ValueError(f"expected N or X,Y,Z, not {','.join(listed(value))}.")
    return sides * 3 if len(sides) == 1 else sides


@dataclass(frozen=True, kw_only=True)
class HpcgOptions:
    group: ClassVar[str] = "HPCG"

    size: tuple[int, ...] = option(
        (),
        "work",
        "Grid size per rank: N or X,Y,Z. Default: 104 on a CPU, and up to 256 on a GPU.",
        parse=_parse_box,
    )
    runtime: float = option(
        60.0,
        "setting",
        "Measure for this many seconds. An official run needs 1800.",
        Bounds(at_least=0, at_most=10**6),
    )


@dataclass(frozen=True, kw_only=True)
class HpcgSpec(HpcgOptions, HardwareSpec):
    """Rate the machine by HPCG, the multigrid conjugate-gradient benchmark."""

    benchmark: ClassVar[str] = "hpcg"
    meaningless: ClassVar[tuple[str, ...]] = (
        *HardwareSpec.meaningless,
        *("steps", "min_time", "max_time"),
    )

    def check_together(self) -> None:
        if any(side < 16 or side % 2 ** (HPCG_LEVELS - 1) for side in self.size):
            raise UsageError("--size: HPCG needs sides that are multiples of 8, and at least 16.")
        if self.size and max(self.size) > 8 * min(self.size):
            raise UsageError("--size: HPCG allows no side to be over 8 times another.")
        if math.prod(self.size) > HPCG_MAX_ROWS:
            raise UsageError(f"--size: a rank's memory holds at most {HPCG_MAX_ROWS:,} points.")

    def check_placement(self, plan: Plan) -> None:
        grid = process_grid(plan.worker_count, 3)
        if not self.each_device and max(grid) > 8 * min(grid):
            raise UsageError(
                f"{plan.worker_count} ranks make a grid of {'×'.join(map(str, grid))}, and HPCG "
                "allows no side to be over 8 times another. Use another count."
            )


@dataclass(frozen=True, kw_only=True)
class TensorOptions:
    group: ClassVar[str] = "Tensors"

    model: str | None = option(
        None,
        "work",
        "Reduce tensors shaped like this built-in model's gradients. Default: resnet50.",
    )
    graph: list[Any] | None = option(None, "work", "That model, as data.", parse=list, hidden=True)
    size: tuple[int, ...] = option(
        (),
        "work",
        f"Or one tensor of so many bytes: {NOTATION}.",
        parse=partial(parse_bytes, multiple=4),
    )


@dataclass(frozen=True, kw_only=True)
class AllReduceSpec(ReductionOptions, DistributedSpec, TensorOptions):
    """Measure the all-reduce of gradients, and check the sums."""

    benchmark: ClassVar[str] = "allreduce"

    def check_together(self) -> None:
        if self.model and self.size:
            raise UsageError("--model and --size cannot be used together.")
        if self.framework != "torch":
            raise UsageError("`run allreduce` needs --framework torch.")
        if self.each_device or (self.devices == 1 and self.hosts_count == 1):
            raise UsageError(NEEDS_TWO_RANKS)

    @property
    def sweep_sizes(self) -> tuple[int, ...]:
        return self.size

    @property
    def is_sweep(self) -> bool:
        return len(self.size) > 1 or super().is_sweep
