"""A throughput, as people read it."""

from trainmark.core.result import Result
from trainmark.report.text import number


def margin_text(result: Result) -> str:
    rate = result.metrics["throughput"]
    if not (rate.high and rate.value):
        return ""
    # Past 100%, ± would read as a negative rate.
    factor = rate.high / rate.value
    return f" ±{factor - 1:.1%}" if factor < 2 else f" ×/÷{number(factor, 2)}"


def rate_text(result: Result) -> str:
    rate = result.metrics["throughput"]
    return f"{number(rate.value)} {rate.unit}"
