"""A Result's main figure, which is its throughput if it has one, as people read it."""

from collections.abc import Iterable

from trainmark.core.result import Metric, Result
from trainmark.report.text import amount, number

# What trainmark records beside any program's own figures. Of these, `wall_time` says the most.
_RECORDED = (
    *("wall_time", "seconds", "samples", "steps", "warmup_steps", "compile_time"),
    *("step_time_mean", "step_time_median", "step_time_p99", "time_to_first_step"),
    *("peak_memory", "cpu_time", "gpu_peak_memory", "gpu_energy", "cpu_energy"),
)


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
    # Past 100%, ± would read as a negative rate.
    factor = figure.high / figure.value
    return f" ±{factor - 1:.1%}" if factor < 2 else f" ×/÷{number(factor, 2)}"
