"""A throughput, as people read it."""

from trainmark.core.result import Result
from trainmark.report.text import number


def margin_text(result: Result) -> str:
    rate = result.metrics["throughput"]
    return f" ±{rate.high / rate.value - 1:.1%}" if rate.high and rate.value else ""


def rate_text(result: Result) -> str:
    rate = result.metrics["throughput"]
    return f"{number(rate.value)} {rate.unit}"
