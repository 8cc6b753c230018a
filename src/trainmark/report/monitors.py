"""What the monitors saw: a few lines for a summary, and a table of everything."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from trainmark.core.result import Result
from trainmark.report.rates import main_figure
from trainmark.report.text import duration, number, print_line, size, table
from trainmark.results.monitors import MEASURE, channels_of

_STATISTICS = ("mean", "p95", "peak")


def usage_lines(result: Result) -> Iterator[tuple[str, str]]:
    value = result.value
    is_headline = main_figure(result) == "wall_time" and not result.repeats[1:]
    if result.benchmark in ("watch", "monitor") and value("wall_time") and not is_headline:
        yield "Duration", duration(value("wall_time")) + (" each" if result.repeats[1:] else "")
    if (seconds := value("cpu_time")) is not None:
        busy = _mean(result, "cpu", "cores", "{:.2f} cores").values()
        yield "CPU", "; ".join([*busy, f"{duration(seconds)} in all"])
    if peak := value("peak_memory"):
        yield "Memory", f"{size(peak)} at the host's peak"
    busy_by_device = _mean(result, "gpu", "utilization", "{:.0%} busy")
    for device, memory in channels_of(result.monitors, "gpu", "memory").items():
        parts = [busy_by_device.get(device), f"{size(memory['peak'])} at its peak", device]
        yield "GPU", "; ".join(filter(None, parts))
    if per_joule := value("samples_per_joule"):
        yield "Energy", f"{number(per_joule)} {result.metrics['samples_per_joule'].unit}"


def _mean(result: Result, monitor: str, name: str, form: str) -> dict[str, str]:
    """By device: while measuring, if that phase is known."""
    found = {}
    for device, channel in channels_of(result.monitors, monitor, name).items():
        if MEASURE in channel["phases"]:
            found[device] = form.format(channel["phases"][MEASURE]["mean"]) + " while measuring"
        elif channel["mean"] is not None:
            found[device] = form.format(channel["mean"]) + " on average"
    return found


def print_monitors(out: Console, result: Result) -> None:
    rows: list[list[object]] = []
    missing = []
    for monitor, summary in result.monitors.items():
        if summary["missing_because"]:
            missing.append(f"{monitor}: {summary['missing_because']}")
        for name, channel in summary["channels"].items():
            if channel["mean"] is None:
                missing.append(f"{monitor} {name}: {channel.get('missing_because')}")
                continue
            rows.append([f"{monitor} {name}", "all", *_figures(channel, channel["unit"])])
            for phase, own in channel["phases"].items():
                rows.append(["", phase, *_figures(own, channel["unit"])])
    if rows:
        out.print()
        headers = ["Monitor", "Phase", "Mean", "p95", "Peak", "Unit"]
        out.print(table(headers, rows, right=("Mean", "p95", "Peak")))
    for text in missing:
        print_line(out, text, "dim", "  Unknown: ")


def _figures(statistics: dict[str, Any], unit: str) -> list[str]:
    scale = 2**20 if unit.startswith("bytes") else 1
    values = (statistics[name] and statistics[name] / scale for name in _STATISTICS)
    return [*map(number, values), unit.replace("bytes", "MiB")]
