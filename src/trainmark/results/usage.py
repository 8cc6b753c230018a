"""The metrics that follow from the monitors' summaries."""

from collections.abc import Iterator

from trainmark.core.events import Event
from trainmark.core.result import Metric
from trainmark.results.monitors import Summaries, channels_of, figures
from trainmark.results.phases import MEASURE

_ENERGY_MONITORS = {"gpu": "the GPUs", "rapl": "the CPU packages"}


def usage_metrics(summaries: Summaries, ending: Event) -> Iterator[tuple[str, Metric]]:
    """Of one process. The kernel's totals and the samples each miss things, and neither adds."""

    def whole(monitor: str, name: str, statistic: str) -> list[float]:
        complete = not summaries.get(monitor, {}).get("missing_because")
        return figures(summaries, monitor, name, statistic) if complete else []

    def largest(key: str, sampled: list[float]) -> float | None:
        return max(sampled + ([] if ending.get(key) is None else [ending[key]]), default=None)

    if ending or summaries:
        peak = largest("peak_memory", whole("memory", "used", "peak"))
        yield "peak_memory", Metric(peak, "bytes", "lower")
        yield "cpu_time", Metric(largest("cpu_time", whole("cpu", "cores", "total")), "s")
    if peaks := whole("gpu", "memory", "peak"):
        yield "gpu_peak_memory", Metric(max(peaks), "bytes", "lower")
    for name, monitor in (("gpu_energy", "gpu"), ("cpu_energy", "rapl")):
        if joules := whole(monitor, "energy", "total"):
            yield name, Metric(sum(joules), "J", "lower")


def efficiency(summaries: Summaries, throughput: Metric) -> tuple[Metric, str] | None:
    """Work for each joule while measuring, and a note on whose joules those are."""
    watts = {name: figures(summaries, name, "energy", "mean", MEASURE) for name in _ENERGY_MONITORS}
    total = sum(map(sum, watts.values()))
    if not (total and throughput.value) or (
        channels_of(summaries, "gpu", "energy") and not watts["gpu"]
    ):
        return None
    sources = " and ".join(title for name, title in _ENERGY_MONITORS.items() if watts[name])
    unit = throughput.unit.removesuffix("/s") + "/J"
    note = f"Work per joule counts all the energy of {sources}, and no other."
    return Metric(throughput.value / total, unit, "higher"), note
