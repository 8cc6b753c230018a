"""What the page holds of each run: a row of the overview, and the rest for its own view."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from trainmark.core.errors import DAMAGE
from trainmark.core.events import encode
from trainmark.core.result import Result
from trainmark.report.entries import Entry
from trainmark.report.figures import coverage_text, interval_text, metric_rows
from trainmark.report.hardware import peak_text
from trainmark.report.html.curves import timelines
from trainmark.report.html.points import work_of, work_title
from trainmark.report.rates import figure_text, main_figure, margin_text
from trainmark.report.text import amount, duration
from trainmark.report.titles import is_foreign
from trainmark.spec.command_line import reproducing


def row(entry: Entry) -> dict[str, Any]:
    result, machine = entry.result, entry.result.machine
    return {
        **{key: getattr(result, key) for key in ("id", "started", "benchmark", "status", "error")},
        **{key: getattr(entry, key) for key in ("work", "where", "verdict", "urgency", "doubts")},
        "figure": _figure(result),
        "gates": [vars(gate) for gate in entry.gates],
        "labels": [f"{key}={value}" for key, value in result.labels.items()],
        "model": result.spec.get("model"),
        "framework": None if is_foreign(result) else result.spec["framework"],
        "machine": (machine.get("gpu") or {}).get("name") or machine.get("cpu_model"),
        "host": machine.get("hostname"),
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


def details(entry: Entry, most_points: int, warn: Callable[[str], None]) -> dict[str, Any]:
    result, explained, curves = entry.result, [], []
    coverage, peak = coverage_text(result), None
    try:
        peak = peak_text(result)
        explained = list(_explained(result))
        curves = timelines(entry.folder, most_points) if entry.folder and most_points else []
    except (OSError, msgspec.DecodeError, *DAMAGE) as error:
        warn(f"Run {result.id} is damaged, so it has no curves: {error}")
    about = {
        "result": vars(result) | {"metrics": None},
        "metrics": metric_rows(result),
        "coverage": coverage,
        "peak": peak,
        "work": (work_title(result), work_of(result)),
        "explained": explained,
        "command": reproducing(result),
    }
    # msgspec is the faster at numbers, but refuses some of the strings that users' text can hold.
    return {"about": msgspec.Raw(encode(about)), "timelines": curves}


def _explained(result: Result) -> Iterator[dict[str, Any]]:
    """The tables of --explain. `figures` are the columns that hold them."""
    if controls := result.diagnosis.get("controls"):
        rows = [
            (each["name"], rate and amount(rate["value"], rate["unit"]), each["text"])
            for each in controls
            for rate in [each["throughput"]]
        ]
        headers = ["Run", "Throughput", "Finding"]
        yield {"title": "Control runs", "headers": headers, "rows": rows, "figures": [1]}
    if operators := result.diagnosis.get("operators"):
        costs = [
            (each["name"], each["calls"], duration(each["seconds"]), f"{each['share']:.1%}")
            for each in operators
        ]
        headers = ["Operator", "Calls", "Time", "Share"]
        yield {
            "title": "Costliest operators",
            "headers": headers,
            "rows": costs,
            "figures": [1, 2, 3],
        }
