"""The problem's levels, reordered and stored on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmark.benchmarks.hardware.halo import Halo
from trainmark.benchmarks.hardware.hpcg.orderings import Indices, Ordering, starts_of
from trainmark.benchmarks.hardware.hpcg.problem import DIAGONAL, Problem
from trainmark.kernels import assembly
from trainmark.kernels.interface import Array, Entries, Kernels, Matrix


@dataclass(frozen=True)
class Level:
    ordering: Ordering
    matrix: Matrix
    halo: Halo
    r: Array
    x: Array  # with room for other ranks' values
    kept: Array
    # The next level's points among this one's, and their rows; None on the coarsest.
    coarse_points: Array
    coarse_rows: Any
    entries: dict[int, int]  # how many are stored, by side


def build_levels(
    problems: list[Problem], kernels: Kernels, order: Callable[[Indices], Ordering]
) -> list[Level]:
    orderings = [order(problem.columns) for problem in problems]
    coarser: list[Ordering | None] = [*orderings[1:], None]
    return [_level(kernels, *each) for each in zip(problems, orderings, coarser, strict=True)]


def _level(kernels: Kernels, problem: Problem, own: Ordering, coarse: Ordering | None) -> Level:
    count, entries = len(own.rows), {}
    position = np.arange(problem.width, dtype=np.uint32)
    position[own.rows] = position[:count].copy()

    def stored(rows: Indices, layout: Ordering, side: int) -> Entries:
        found = _store(problem, rows, position, side, layout, kernels.lanes)
        entries[side] = int(found.lengths.sum())
        return Entries(*map(kernels.upload, found))

    diagonal = kernels.zeros(count)
    diagonal += DIAGONAL
    sides = (stored(own.rows, own, side) for side in (assembly.LOWER, assembly.UPPER))
    matrix = Matrix(own.colours, kernels.upload(own.blocks), diagonal, *sides)
    coarse_points = coarse_rows = None
    if coarse:
        points = problem.coarse_points[coarse.rows].astype(np.int64)
        coarse_points = kernels.upload(position[points])
        coarse_rows = stored(points, coarse, assembly.BOTH)
    box, places = problem.box, problem.places
    shared = [(position[places[edge]], places[shell]) for _, edge, shell in box.neighbours()]
    r, x, kept = map(kernels.zeros, (count, problem.width, count))
    halo = Halo(box, kernels, shared)
    return Level(own, matrix, halo, r, x, kept, coarse_points, coarse_rows, entries)


def _store(
    problem: Problem, rows: Indices, position: Indices, side: int, layout: Ordering, lanes: int
) -> Entries:
    lengths, firsts = np.empty(len(rows), np.uint8), layout.blocks[:-1]
    assembly.count(problem.columns, rows, position, side, lengths)
    over_block = np.add if lanes == 1 else np.maximum
    offsets = starts_of(lanes * over_block.reduceat(lengths, firsts, dtype=np.int64))
    columns, values = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1])
    generated, out = (problem.columns, problem.values), (offsets, columns, values)
    assembly.store(generated, rows, position, side, (layout.colours, layout.blocks), lanes, out)
    return Entries(offsets, lengths, columns, values)
