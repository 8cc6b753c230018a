"""The page: its data, styles, scripts and chart library in one file."""

import base64
import gzip
import importlib.metadata
import importlib.resources
import json
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

import msgspec
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.serialization import to_json
from trainmark.report.entries import ReportEntry
from trainmark.report.figures import (
    control_rate,
    coverage_text,
    figure_heading,
    figure_text,
    interval_text,
    main_figure,
    margin_text,
    metric_rows,
    peak_text,
)
from trainmark.report.html import charts
from trainmark.report.html.charts import over_time, points_of, work_of, work_title
from trainmark.report.html.curves import PANELS, timelines
from trainmark.report.html.templating import render
from trainmark.report.text import duration, plural
from trainmark.report.titles import device_name, is_foreign
from trainmark.spec.command_line import reproducing

BUNDLE_SIZE = 20  # runs that are packed together, since they have so much in common
MOST_RUNS_WITH_CURVES = 1_000  # the newest
POINTS_IN_ALL, MOST_POINTS_A_RUN = 800_000, 16_000

# They share one scope, in this order.
_SCRIPTS = "dom data filters overview charts comparisons history timeline run overlay main"


def _encode(data: object) -> str:
    try:
        return json.dumps(data, allow_nan=False, separators=(",", ":"))
    except ValueError:  # rare, and `to_json` is slow
        return json.dumps(to_json(data), separators=(",", ":"))


def _overview_row(entry: ReportEntry) -> dict[str, Any]:
    result = entry.result
    return {
        **{key: getattr(result, key) for key in ("id", "started", "benchmark", "status", "error")},
        **{key: getattr(entry, key) for key in ("work", "where", "verdict", "urgency", "doubts")},
        "figure": _figure(result),
        "gates": [{"gate": g.gate, "verdict": g.verdict, "reason": g.reason} for g in entry.gates],
        "labels": [f"{key}={value}" for key, value in result.labels.items()],
        "model": result.spec.model,
        "framework": None if is_foreign(result) else result.spec.framework,
        "machine": device_name(result),
        "host": result.machine.hostname,
    }


def _figure(result: Result) -> dict[str, Any] | None:
    if result.status != "ok" or (name := main_figure(result)) is None:
        return None
    metric = result.metrics[name]
    return {
        "name": name,
        "value": metric.value,
        "unit": metric.unit,
        "text": figure_text(result, margin=False),
        "margin": margin_text(result).strip(),
        "interval": interval_text(metric),
    }


def _details(entry: ReportEntry, most_points: int, warn: Callable[[str], None]) -> dict[str, Any]:
    result = entry.result
    try:
        curves = timelines(entry.folder, most_points) if entry.folder and most_points else []
    except UsageError as error:
        curves = []
        warn(f"Run {result.id} is damaged, so it has no curves: {error}")
    about = {
        "result": vars(result) | {"metrics": None},
        "metrics": metric_rows(result),
        "coverage": coverage_text(result),
        "peak": peak_text(result),
        "work": (work_title(result), work_of(result)),
        "explained": list(_explain_tables(result)),
        "command": reproducing(result),
    }
    # msgspec is the faster at numbers, but refuses some of the strings that users' text can hold.
    return {"about": msgspec.Raw(_encode(about)), "timelines": curves}


def _explain_tables(result: Result) -> Iterator[dict[str, Any]]:
    """The tables of --explain. `figures` are the columns that hold them."""
    if controls := result.diagnosis.controls:
        rows = [(each.name, control_rate(each), each.text) for each in controls]
        headers = ["Run", "Throughput", "Finding"]
        yield {"title": "Control runs", "headers": headers, "rows": rows, "figures": [1]}
    if operators := result.diagnosis.operators:
        costs = [
            (each.name, each.calls, duration(each.seconds), f"{each.share:.1%}")
            for each in operators
        ]
        headers = ["Operator", "Calls", "Time", "Share"]
        yield {
            "title": "Costliest operators",
            "headers": headers,
            "rows": costs,
            "figures": [1, 2, 3],
        }


def page(entries: Sequence[ReportEntry], problems: list[str]) -> str:
    """It adds to `problems`, and shows them all."""
    points = points_of(entries)
    index = {
        "runs": [_overview_row(entry) for entry in entries],
        "figure_heading": figure_heading(entry.result for entry in entries),
        "bars": {"setups": charts.across_setups(points), "work": charts.across_work(points)},
        "scaling": charts.scaling(points),
        "bandwidth": charts.bandwidth(points),
        "history": over_time(points),
        "panels": PANELS,
        "bundle_size": BUNDLE_SIZE,
    }
    bundles = _bundles(entries, problems.append)
    days = sorted(entry.result.started[:10] for entry in entries)
    period = " to ".join(dict.fromkeys([days[0], days[-1]]))
    return render(
        "page.html",
        title="trainmark report",
        scope=f"{plural(len(entries), 'run')}, {period}",
        problems=problems,
        version=importlib.metadata.version("trainmark"),
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M}",
        index=Markup(_encode(index).replace("<", "\\u003c")),
        bundles=bundles,
        style=Markup(_static("page.css")),
        script=Markup("\n".join(_static(f"{name}.js") for name in _SCRIPTS.split())),
        plotly=Markup(get_plotlyjs()),
    )


def _static(name: str) -> str:
    return (importlib.resources.files("trainmark.report.html") / "static" / name).read_text("utf-8")


def _bundles(entries: Sequence[ReportEntry], warn: Callable[[str], None]) -> list[Markup]:
    older = max(0, len(entries) - MOST_RUNS_WITH_CURVES)
    if older:
        warn(
            f"Only the newest {MOST_RUNS_WITH_CURVES:,} runs have curves. Select fewer for others."
        )
    points = min(MOST_POINTS_A_RUN, POINTS_IN_ALL // (len(entries) - older))
    bundles = []
    for first in range(0, len(entries), BUNDLE_SIZE):
        some = enumerate(entries[first : first + BUNDLE_SIZE], first)
        data = [_details(entry, points if index >= older else 0, warn) for index, entry in some]
        packed = gzip.compress(msgspec.json.encode(data), compresslevel=4, mtime=0)
        bundles.append(Markup(base64.b64encode(packed).decode()))
    return bundles
