"""One monitor's samples, in bounded space however long the run."""

import random
from typing import Any, NamedTuple

MOST_POINTS = 1024


class Cell(NamedTuple):
    """One channel during one point."""

    mean: float
    peak: float | None
    sample: float | None  # one real sample, drawn fairly: a percentile of means would be too low
    seconds: float


class Point(NamedTuple):
    start: float
    end: float
    cells: dict[str, Cell]


class Series:
    """When it is full, neighbouring points merge, and later ones take twice as many samples."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._samples_a_point = 1
        self._room = 0  # for samples in the last point
        self._random = random.Random(0)

    def add(self, point: Point) -> None:
        points = self._points
        if self._room:
            points[-1] = self._merge(points[-1], point)
            self._room -= 1
            return
        if len(points) == MOST_POINTS:
            self._points = list(map(self._merge, points[::2], points[1::2]))
            self._samples_a_point *= 2
        self._points.append(point)
        self._room = self._samples_a_point - 1

    def _merge(self, first: Point, second: Point) -> Point:
        cells = first.cells | second.cells
        for name in first.cells.keys() & second.cells.keys():
            a, b = first.cells[name], second.cells[name]
            seconds = a.seconds + b.seconds
            mean = (a.mean * a.seconds + b.mean * b.seconds) / seconds
            peak = max((each for each in (a.peak, b.peak) if each is not None), default=None)
            drawn = a if self._random.random() * seconds < a.seconds else b
            cells[name] = Cell(mean, peak, drawn.sample, seconds)
        return Point(first.start, second.end, cells)

    def to_data(self) -> dict[str, Any]:
        points = list(self._points)
        names = dict.fromkeys(name for point in points for name in point.cells)
        return {
            "start": [round(point.start, 4) for point in points],
            "end": [round(point.end, 4) for point in points],
            "channels": {name: _columns([p.cells.get(name) for p in points]) for name in names},
        }


def _columns(cells: list[Cell | None]) -> dict[str, Any]:
    known = [cell for cell in cells if cell]
    columns: dict[str, Any] = {
        key: [_short(getattr(cell, key)) if cell else None for cell in cells]
        for key in ("mean", "peak", "sample")
    }
    return columns | {"integral": sum(cell.mean * cell.seconds for cell in known)}


def _short(value: float | None) -> float | None:
    if value is None:
        return None
    return round(value) if abs(value) >= 1e4 or value == int(value) else float(f"{value:.5g}")
