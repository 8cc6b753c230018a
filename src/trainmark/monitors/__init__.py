"""Monitors of a process tree and its machine, and their registry."""

import pkgutil
import runpy
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.monitors.base import Monitor

MONITORS = {
    "cpu": "trainmark.monitors.cpu:Cpu",
    "memory": "trainmark.monitors.memory:Memory",
    "contention": "trainmark.monitors.contention:Contention",
    "disk": "trainmark.monitors.disk:Disk",
    "network": "trainmark.monitors.network:Network",
    "rapl": "trainmark.monitors.rapl:Rapl",
    "gpu": "trainmark.monitors.gpu:Gpu",
}


def make_monitors(users: tuple[str, ...] = ()) -> list[Monitor]:
    """The built-in ones, and the user's, each given as FILE.py:CLASS or MODULE:CLASS."""
    built_in = [pkgutil.resolve_name(source)() for source in MONITORS.values()]
    return [*built_in, *map(_load, users)]


def _load(source: str) -> Monitor:
    place, _, name = source.rpartition(":")
    try:
        if place.endswith(".py"):
            made = runpy.run_path(str(Path(place).expanduser()))[name]()
        else:
            made = pkgutil.resolve_name(source)()
    except Exception as error:
        raise UsageError(f"--monitor: cannot load {source}: {error!r}") from None
    if not isinstance(made, Monitor):
        raise UsageError(f"--monitor: {source} is not a subclass of trainmark.Monitor.")
    return made
