"""How fast a setup trains deep-learning models, and whether to trust that number."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainmark.api import load, run, to_pandas
    from trainmark.benchmark_util import (
        BenchmarkMonitor,
        BenchmarkUtil,
        CPUMonitor,
        GPUMonitor,
        MemoryMonitor,
    )
    from trainmark.core.errors import UsageError
    from trainmark.core.result import Metric, Result
    from trainmark.monitoring import monitor
    from trainmark.monitors.base import Channel, Monitor

__all__ = [
    "BenchmarkMonitor",
    "BenchmarkUtil",
    "CPUMonitor",
    "Channel",
    "GPUMonitor",
    "MemoryMonitor",
    "Metric",
    "Monitor",
    "Result",
    "UsageError",
    "load",
    "monitor",
    "run",
    "to_pandas",
]

_MODULES = {
    **dict.fromkeys(("run", "load", "to_pandas"), "api"),
    "UsageError": "core.errors",
    "Metric": "core.result",
    "Result": "core.result",
    "monitor": "monitoring",
    **dict.fromkeys(("Monitor", "Channel"), "monitors.base"),
    **dict.fromkeys(
        ("BenchmarkUtil", "BenchmarkMonitor", "CPUMonitor", "GPUMonitor", "MemoryMonitor"),
        "benchmark_util",
    ),
}


# Lazy, because workers import this package in environments that lack the front ends' needs.
def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trainmark' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainmark.{_MODULES[name]}"), name)
