"""Any metric as people read it, with its unit."""

from trainmark.core.result import Metric, Result
from trainmark.report.text import amount, duration, number, scale_of

INTERVALS = {"within_run": "within the run", "between_runs": "between processes"}


def bounds_text(metric: Metric) -> str:
    """In the unit that its value is shown in."""
    if metric.value is None or metric.low is None or metric.high is None:
        return ""
    factor, unit = scale_of(metric.value, metric.unit)
    low = number(metric.low * factor) + ("%" if unit == "%" else "")
    return f"{low} to {number(metric.high * factor)}{unit}"


def interval_text(metric: Metric) -> str:
    bounds = bounds_text(metric)
    return f"{bounds}, {INTERVALS[metric.interval]}" if bounds and metric.interval else ""


def coverage_text(result: Result) -> str:
    """How much the throughput's interval has seen. Empty without one, or if a log does not say."""
    steps, seconds = result.value("steps"), result.value("seconds")
    parts = [steps and counted(round(steps), "step"), seconds and duration(seconds)]
    extent = " and ".join(part for part in parts if isinstance(part, str))
    if not (extent and result.value("throughput") and result.metrics["throughput"].interval):
        return ""
    return f"The interval speaks for the {extent} measured, not for rarer stalls or later changes."


def metric_rows(result: Result) -> list[tuple[str, str, str]]:
    """Each metric's name, value and 95% interval."""
    return [
        (name, amount(metric.value, metric.unit), interval_text(metric))
        for name, metric in result.metrics.items()
    ]


def valid_rate(result: Result) -> Metric | None:
    """The throughput, if there is one that may be shown as a figure."""
    is_valid = result.status == "ok" and result.value("throughput")
    return result.metrics["throughput"] if is_valid else None


def doubts_of(result: Result) -> list[str]:
    return [doubt["text"] for doubt in result.diagnosis.get("doubts", [])]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
