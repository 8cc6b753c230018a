"""HPCG's count of operations, and its rating."""

import math
from collections.abc import Sequence

from trainmark.spec.hardware import HPCG_LEVELS

REFERENCE_ITERATIONS = 50


def nonzeros(whole: Sequence[int]) -> list[int]:
    """Of each level of the whole job's grid."""
    return [math.prod(3 * (side >> level) - 2 for side in whole) for level in range(HPCG_LEVELS)]


def flops_per_set(whole: Sequence[int], iterations: int) -> int:
    counts = nonzeros(whole)
    dots_and_sums = 2 * (3 * iterations + 1) * 2 * math.prod(whole)
    products = (iterations + 1) * 2 * counts[0]
    return dots_and_sums + products + iterations * (10 * sum(counts[:-1]) + 4 * counts[-1])


def rating(whole: Sequence[int], iterations: int, set_seconds: float, preparation: float) -> float:
    """In GFLOP/s. Iterations past 50 earn nothing, and each set pays a tenth of the set-up."""
    credited = flops_per_set(whole, iterations) * REFERENCE_ITERATIONS / iterations
    return credited / (set_seconds + preparation / 10) / 1e9
