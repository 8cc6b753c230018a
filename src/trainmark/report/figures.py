"""A Result's metrics as people read them, and its main figure: the throughput, if it has one."""

from collections.abc import Iterable

from trainmark.core.result import Control, Metric, Result
from trainmark.report.text import amount, duration, number, plural, scale_of

INTERVALS = {"within_run": "within the run", "between_runs": "between processes"}

# The hardware benchmarks' metrics that are shown beside the headline, and their short names.
HARDWARE_METRICS = {
    "triad": "Triad",
    "copy": "Copy",
    "host_to_device": "To GPU",
    "device_to_host": "From GPU",
    "device_to_device": "Within GPU",
    "between_devices": "GPU to GPU",
    "host_to_device_pageable": "To, paged",
    "device_to_host_pageable": "From, paged",
} | {f"throughput_{each}": each for each in ("fp64", "fp32", "tf32", "bf16", "fp16")}

# What trainmark records beside any program's own figures. Of these, `wall_time` says the most.
_RECORDED = (
    *("wall_time", "seconds", "samples", "steps", "warmup_steps", "compile_time"),
    *("step_time_mean", "step_time_median", "step_time_p99", "time_to_first_step"),
    *("peak_memory", "cpu_time", "gpu_peak_memory", "gpu_energy", "cpu_energy"),
)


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
    """What the throughput's interval is based on. Empty without one, or if a log does not say."""
    steps, seconds = result.value("steps"), result.value("seconds")
    parts = [steps and plural(round(steps), "step"), seconds and duration(seconds)]
    extent = " and ".join(part for part in parts if isinstance(part, str))
    if not (extent and result.value("throughput") and result.metrics["throughput"].interval):
        return ""
    return f"The interval covers only the {extent} measured, not rarer stalls or later drift."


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
    return [doubt.text for doubt in result.diagnosis.doubts]


def peak_text(result: Result) -> str | None:
    """The peak behind `mfu` or `bandwidth_share`, if the Result has one and records it."""
    peak = result.diagnosis.peak
    if not (peak and (result.value("mfu") or result.value("bandwidth_share"))):
        return None
    benchmark = "matmul" if result.value("mfu") else "bandwidth"
    when = peak.measured[:16].replace("T", " ")
    return f"{amount(peak.value, peak.unit)}, the peak of `run {benchmark}` on {when} UTC"


def control_rate(control: Control) -> str | None:
    rate = control.throughput or {}
    value = rate.get("value")
    return amount(value, str(rate.get("unit"))) if isinstance(value, int | float) else None


def own_figures(result: Result) -> list[str]:
    """The known metrics that a log or a post-processing function gave, the main one first."""
    known = (name for name, metric in result.metrics.items() if metric.value is not None)
    own = [name for name in known if name not in _RECORDED and name != "throughput"]
    return sorted(own, key=lambda name: name != "time_to_train")


def main_figure(result: Result) -> str | None:
    """The name of the metric that stands for a Result. Nothing stands in for a failed rate."""
    if result.value("throughput"):
        return "throughput"
    if result.status != "ok":
        return None
    return next(iter(own_figures(result) or filter(result.value, _RECORDED)), None)


def figure_heading(results: Iterable[Result]) -> str:
    """For a column of main figures."""
    are_rates = all(main_figure(result) in ("throughput", None) for result in results)
    return "Throughput" if are_rates else "Result"


def named_amount(name: str, metric: Metric) -> str:
    """A rate is known by its unit, and any other figure needs its name."""
    label = "" if name == "throughput" else name.replace("_", " ") + " "
    return label + amount(metric.value, metric.unit)


def figure_text(result: Result, margin: bool = True) -> str | None:
    if (name := main_figure(result)) is None:
        return None
    return named_amount(name, result.metrics[name]) + (margin_text(result) if margin else "")


def margin_text(result: Result) -> str:
    name = main_figure(result)
    figure = result.metrics[name] if name else None
    if not (figure and figure.high and figure.value):
        return ""
    if not is_wide(figure):
        return f" ±{figure.high / figure.value - 1:.1%}"
    factor, _ = scale_of(figure.value, figure.unit)
    low, high = figure.low and figure.low * factor, figure.high * factor
    return f" (between {number(low)} and {number(high)})"


def is_wide(metric: Metric) -> bool:
    """Past 100%, ± would read as a negative rate."""
    return bool(metric.high and metric.value and metric.high / metric.value >= 2)
