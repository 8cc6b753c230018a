"""The page: its data, styles, scripts and chart library in one file."""

import base64
import gzip
import importlib.metadata
import importlib.resources
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

import msgspec
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from trainmark.core.events import encode
from trainmark.report.entries import Entry
from trainmark.report.figures import counted
from trainmark.report.html import charts
from trainmark.report.html.curves import PANELS
from trainmark.report.html.history import over_time
from trainmark.report.html.points import points_of
from trainmark.report.html.runs import details, row
from trainmark.report.html.templating import render
from trainmark.report.rates import figure_heading

BUNDLE_SIZE = 20  # runs that are packed together, since they have so much in common
MOST_RUNS_WITH_CURVES = 1_000  # the newest
POINTS_IN_ALL, MOST_POINTS_A_RUN = 800_000, 16_000

# They share one scope, in this order.
_SCRIPTS = "dom data filters overview charts comparisons history timeline run overlay main"


def page(entries: Sequence[Entry], problems: list[str]) -> str:
    """It adds to `problems`, and shows them all."""
    points = points_of(entries)
    index = {
        "runs": [row(entry) for entry in entries],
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
        scope=f"{counted(len(entries), 'run')}, {period}",
        problems=problems,
        version=importlib.metadata.version("trainmark"),
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M}",
        index=Markup(encode(index).replace("<", "\\u003c")),
        bundles=bundles,
        style=Markup(_static("page.css")),
        script=Markup("\n".join(_static(f"{name}.js") for name in _SCRIPTS.split())),
        plotly=Markup(get_plotlyjs()),
    )


def _static(name: str) -> str:
    return (importlib.resources.files("trainmark.report.html") / "static" / name).read_text("utf-8")


def _bundles(entries: Sequence[Entry], warn: Callable[[str], None]) -> list[Markup]:
    older = max(0, len(entries) - MOST_RUNS_WITH_CURVES)
    if older:
        warn(f"Only the newest {MOST_RUNS_WITH_CURVES:,} runs have curves. Name others for theirs.")
    points = min(MOST_POINTS_A_RUN, POINTS_IN_ALL // (len(entries) - older))
    bundles = []
    for first in range(0, len(entries), BUNDLE_SIZE):
        some = enumerate(entries[first : first + BUNDLE_SIZE], first)
        data = [details(entry, points * (place >= older), warn) for place, entry in some]
        packed = gzip.compress(msgspec.json.encode(data), compresslevel=4, mtime=0)
        bundles.append(Markup(base64.b64encode(packed).decode()))
    return bundles
