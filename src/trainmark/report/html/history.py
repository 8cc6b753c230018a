"""Like runs over time: their levels, and what else changed where the level did."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from trainmark.report.html.charts import Chart, Sorting, joined, place_of
from trainmark.report.html.points import Point, facts_of
from trainmark.results.comparable import belongs_in_history, comparison_key, differences
from trainmark.stats.change_points import SHORTEST_LEVEL, change_points

_MOST_DIFFERENCES = 12


def over_time(points: Sequence[Point]) -> list[Chart]:
    """Those with a change first, then the longest."""
    like = Sorting(
        lambda point: facts_of(dict(comparison_key(point.result)) | {"unit": point.rate.unit}),
        lambda point: point.entry.work,
    )
    groups = like.of([point for point in points if belongs_in_history(point.result)])
    charts = [
        {"title": title, "subtitle": joined(f"Newest: {place_of(own[-1])}", more)} | _history(own)
        for title, more, own in groups
        if len(own) > 1
    ]
    return sorted(charts, key=lambda chart: (not chart["changes"], -len(chart["points"])))


def _history(points: list[Point]) -> Chart:
    rates = [point.rate.value or 0.0 for point in points]
    starts = change_points(rates)
    spans = list(itertools.pairwise([0, *starts, len(points)]))
    levels = [statistics.median(rates[first:end]) for first, end in spans]
    return {
        "unit": points[0].rate.unit,
        "fewest_runs": 2 * SHORTEST_LEVEL,  # in which a change can be found
        "points": [point.at() for point in points],
        "levels": [
            {"first": points[first].run, "last": points[end - 1].run, "value": level}
            for (first, end), level in zip(spans, levels, strict=True)
        ],
        "changes": [
            _change(points[start - 1], points[start], after / before)
            for start, (before, after) in zip(starts, itertools.pairwise(levels), strict=True)
        ],
    }


def _change(before: Point, after: Point, ratio: float) -> dict[str, Any]:
    found = list(map(str, differences(before.result, after.result)))
    if (more := len(found) - _MOST_DIFFERENCES) > 0:
        found[_MOST_DIFFERENCES:] = [f"and {more} more"]
    text = f"{ratio - 1:+.1%}".replace("-", "−")
    return {"before": before.run, "run": after.run, "text": text, "differences": found}
