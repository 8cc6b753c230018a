"""BenchmarkUtil's monitors: the original's keys and units, filled from our own series."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import psutil

from trainmark.core.events import Event, MonitorSeries, of_type
from trainmark.core.result import GpuInfo, Result
from trainmark.monitors.base import Monitor, Value
from trainmark.results.monitors import channels_of

_MIB = 2**20
# Our channel, the original's names for its series and its peak, its unit, and our unit in those.
_GPU_KEYS = (
    ("memory", "memory_usage", "MiB", 1 / _MIB),
    ("utilization", "utilization", "%", 100),
    ("power", "power_drawn", "Watt", 1),
    ("graphics_clock", "graphics_clock", "MHz", 1),
    ("sm_clock", "sm_clock", "MHz", 1),
    ("memory_clock", "memory_clock", "MHz", 1),
    ("temperature", "temperature", "degree C", 1),
)


class Recording:
    """A finished run's series, at the original's interval."""

    def __init__(self, result: Result, events: list[Event], interval: float) -> None:
        self.result, self._interval = result, interval
        self._series = {each.monitor: each for each in of_type(MonitorSeries, events)}

    def means(self, monitor: str, channel: str, scale: float) -> list[float | None]:
        series = self._series.get(monitor)
        if not (series and channel in series.channels and series.channels[channel].mean):
            return []
        values = series.channels[channel].mean
        origin = series.start[0]
        parts = defaultdict(list)
        for start, end, value in zip(series.start, series.end, values, strict=True):
            if value is None:
                continue
            since, until = (start - origin) / self._interval, (end - origin) / self._interval
            for index in range(int(since), int(until) + 1):
                parts[index].append((value, max(1e-9, min(until, index + 1) - max(since, index))))
        # A last sliver of an interval is too short for a fair mean.
        count = max(1, round((series.end[-1] - origin) / self._interval))
        return [
            scale * sum(v * share for v, share in own) / sum(share for _, share in own)
            if (own := parts[index])
            else None
            for index in range(count)
        ]


class BenchmarkMonitor:
    """The base of a user's own monitor. `pid` is the process that runs the function."""

    monitor_type = "custom_monitor"
    pid: int | None = None

    def monitor_running(self) -> None:
        """Take one sample."""

    def monitor_stopped(self) -> None:
        """Summarise the samples."""

    def monitor_stats(self) -> dict[str, Any]:
        return {}


class MonitorAdapter(Monitor):
    """Drives a user's BenchmarkMonitor."""

    def __init__(self, original: BenchmarkMonitor, interval: float) -> None:
        self.original, self.shortest_period = original, interval
        self.name = original.monitor_type
        self.stats: dict[str, Any] = {"error": "The monitor failed; the Result's notes say why"}
        original.pid = os.getpid()

    def sample(self) -> Mapping[str, Value]:
        self.original.monitor_running()
        return {}

    def stop(self) -> None:
        self.original.monitor_stopped()
        self.stats = self.original.monitor_stats()


class BuiltInMonitor(BenchmarkMonitor):
    def read(self, recording: Recording) -> dict[str, Any]:
        raise NotImplementedError


class CPUMonitor(BuiltInMonitor):
    monitor_type = "cpu_monitor"

    def read(self, recording: Recording) -> dict[str, Any]:
        threads = psutil.cpu_count() or 1
        usage = recording.means("cpu", "cores", 100 / threads)
        return {
            "cpu_cores": psutil.cpu_count(logical=False),
            "cpu_threads": threads,
            "cpu_usage_per_second (%/s)": usage,
            "max_cpu_usage (%)": max((each for each in usage if each is not None), default=None),
        }


class MemoryMonitor(BuiltInMonitor):
    monitor_type = "memory_monitor"

    def read(self, recording: Recording) -> dict[str, Any]:
        peak = recording.result.value("peak_memory")
        return {
            "total_memory (GB)": psutil.virtual_memory().total / 2**30,
            "memory_usage_per_second (MBps)": recording.means("memory", "used", 1 / _MIB),
            "max_memory_usage (MB)": peak and peak / _MIB,
        }


class GPUMonitor(BuiltInMonitor):
    monitor_type = "gpu_monitor"

    def read(self, recording: Recording) -> dict[str, Any]:
        result = recording.result
        uuids = list(channels_of(result.monitors, "gpu", "memory"))
        if not uuids:
            return {"error": "Monitor was disabled"}
        known = {card.uuid: card for card in result.machine.gpus}
        cards = {uuid: known.get(uuid, GpuInfo()) for uuid in uuids}
        stats = {
            "gpu_count": len(uuids),
            "gpu_devices": uuids,
            "gpu_total_memory (in MiB)": {
                uuid: card.memory and card.memory // _MIB for uuid, card in cards.items()
            },
            "gpu_power_limit (in Watt)": {u: cards[u].get("power_limit_watts") for u in uuids},
        }
        for channel, key, unit, scale in _GPU_KEYS:
            stats[f"gpu_{key}_per_interval (in {unit})"] = {
                uuid: recording.means("gpu", f"{uuid}/{channel}", scale) for uuid in uuids
            }
            stats[f"gpu_max_{key} (in {unit})"] = {
                uuid: summary.peak and summary.peak * scale
                for uuid, summary in channels_of(result.monitors, "gpu", channel).items()
            }
        return stats
