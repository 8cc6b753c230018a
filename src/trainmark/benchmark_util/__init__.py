"""BenchmarkUtil's interface and stats file, as a thin layer over `trainmark.monitor`."""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, cast

from trainmark.benchmark_util.monitors import (
    BenchmarkMonitor,
    BuiltInMonitor,
    CPUMonitor,
    GPUMonitor,
    MemoryMonitor,
    MonitorAdapter,
    Recording,
)
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.serialization import to_json
from trainmark.monitoring import MonitoredRun, monitor
from trainmark.store import read_events
from trainmark.timing.step_timer import TIMED_PHASES

__all__ = ["BenchmarkMonitor", "BenchmarkUtil", "CPUMonitor", "GPUMonitor", "MemoryMonitor"]

F = TypeVar("F", bound=Callable[..., Any])


class BenchmarkUtil:
    def __init__(
        self,
        model_name: str,
        stats_save_path: str | os.PathLike[str],
        monitors: Iterable[BenchmarkMonitor | type[BenchmarkMonitor]] | None = None,
        benchmark_interval: float = 1,
    ) -> None:
        self.model_name, self.stats_save_path = model_name, Path(stats_save_path)
        self.monitors, self.benchmark_interval = list(monitors or ()), max(1, benchmark_interval)
        self.run: MonitoredRun = monitor(model_name)  # for `step`, `phase` and `result`
        for each in self.monitors:
            if not issubclass(each if isinstance(each, type) else type(each), BenchmarkMonitor):
                raise UsageError(f"{each!r} is not a BenchmarkMonitor.")

    def monitor(self, function: F) -> F:
        """Each call that returns writes a stats file. One that raises writes none."""

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            self.stats_save_path.mkdir(parents=True, exist_ok=True)
            monitors = [each() if isinstance(each, type) else each for each in self.monitors]
            adapters = [
                MonitorAdapter(m, self.benchmark_interval)
                for m in monitors
                if not isinstance(m, BuiltInMonitor)
            ]
            timestamp = f"{datetime.now():%Y%m%d_%H%M%S}"
            with monitor(self.model_name, monitors=adapters, quiet=True) as run:
                self.run = run
                returned = function(*arguments, **keywords)
            assert run.result
            assert run.folder
            if run.result.status != "ok":
                raise RuntimeError(run.result.error)
            recording = Recording(run.result, read_events(run.folder), self.benchmark_interval)
            annotations = getattr(function, "__annotations__", {})
            stats = {
                "benchmark_name": self.model_name,
                "timestamp": timestamp,
                "function_name": getattr(function, "__name__", repr(function)),
                "function_annotations": {key: str(value) for key, value in annotations.items()},
                "total_elapsed_time (secs)": run.result.value("wall_time"),
                "monitor_statistics": _statistics(monitors, adapters, recording) or None,
                "internal_time": _internal_time(run.result),
            }
            print(f"Stats are in {self._write(stats, timestamp)}", file=sys.stderr)
            return returned

        return cast(F, call)

    def _write(self, stats: dict[str, Any], timestamp: str) -> Path:
        stem = f"benchmark_{re.sub(r'[ /]', '_', self.model_name)}_{timestamp}"
        names = (f"{stem}{f'_{count}' if count > 1 else ''}.json" for count in itertools.count(1))
        path = next(each for each in map(self.stats_save_path.joinpath, names) if not each.exists())
        path.write_text(json.dumps(to_json(stats), indent=2, default=str) + "\n")
        return path


def _statistics(
    monitors: list[BenchmarkMonitor], adapters: list[MonitorAdapter], recording: Recording
) -> dict[str, Any]:
    found = {m.monitor_type: m.read(recording) for m in monitors if isinstance(m, BuiltInMonitor)}
    return found | {each.original.monitor_type: each.stats for each in adapters}


def _internal_time(result: Result) -> float | None:
    marked = sum(seconds for name, seconds in result.phases.items() if name in TIMED_PHASES)
    return result.value("seconds") or marked or result.value("wall_time")
