"""Monitors of a process tree and its machine, and their registry."""

import pkgutil
import runpy
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.monitors.base import Monitor

MONITORS = {
    "cpu": "trainmark.monitors.system:Cpu",
    "memory": "trainmark.monitors.memory:Memory",
    "contention": "trainmark.monitors.system:Contention",
    "disk": "trainmark.monitors.system:Disk",
    "network": "trainmark.monitors.system:Network",
    "rapl": "trainmark.monitors.system:Rapl",
    "gpu": "trainmark.monitors.gpu:Gpu",
}


def make_monitors(custom: tuple[str, ...] = ()) -> list[Monitor]:
    """The built-in ones, and the user's, each given as FILE.py:CLASS or MODULE:CLASS."""
    built_in = [pkgutil.resolve_name(source)() for source in MONITORS.values()]
    return [*built_in, *map(_load, custom)]


def _load(source: str) -> Monitor:
    location, _, name = source.rpartition(":")
    try:
        if location.endswith(".py"):
            monitor = runpy.run_path(str(Path(location).expanduser()))[name]()
        else:
            monitor = pkgutil.resolve_name(source)()
    except Exception as error:
        raise UsageError(f"--monitor: cannot load {source}: {error!r}") from None
    if not isinstance(monitor, Monitor):
        raise UsageError(f"--monitor: {source} is not a subclass of trainmark.Monitor.")
    return monitor
