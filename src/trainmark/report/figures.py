"""Any metric as people read it, with its unit."""

from trainmark.core.result import Metric, Result
from trainmark.report.text import UNKNOWN, duration, number, size

INTERVALS = {"within_run": "within the run", "between_runs": "between processes"}


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return UNKNOWN
    if unit == "s":
        return duration(value)
    if unit == "fraction":
        return f"{number(100.0 * value)}%"
    return size(value) if unit == "bytes" and value >= 2**20 else f"{number(value)} {unit}"


def interval_text(metric: Metric) -> str:
    if metric.low is None or metric.high is None or not metric.interval:
        return ""
    return (
        f"{number(metric.low)} to {amount(metric.high, metric.unit)}, {INTERVALS[metric.interval]}"
    )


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
