"""The best rates measured so far, each filed under exactly the hardware that reached it."""

import hashlib
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

from trainmark.core.files import replacing
from trainmark.core.paths import cache_dir
from trainmark.machine import limits
from trainmark.machine.cuda_driver import Gpu
from trainmark.machine.memory import physical_memory

Hardware = dict[str, Any]


def gpu_hardware(gpu: Gpu, clocks: str | None) -> Hardware:
    """A slice of a GPU may give the whole one's UUID, but never its memory."""
    return {"gpu": gpu.uuid, "name": gpu.name, "memory": gpu.memory, "clocks": clocks}


def cpu_hardware(cpus: list[int], threads: int) -> Hardware:
    """Hosts that share a home folder may share a name too, and a rented one may be resized."""
    described = " ".join(limits.read_words(Path("/proc/cpuinfo")))
    kind = re.search(r"cpu family.*?stepping|CPU implementer.*?CPU revision", described)
    return {
        "host": [platform.node(), *limits.read_words(Path("/etc/machine-id"))],
        "cpu": [platform.machine(), kind and kind[0], os.cpu_count()],
        "memory_gib": round(physical_memory() / 2**30),
        "cpus": cpus,
        "quota": limits.cpu_quota(),
        "threads": threads,
    }


def recall(what: str, hardware: Hardware) -> float | None:
    try:
        return float(json.loads(_file(what, hardware).read_text())["rate"])
    except (OSError, ValueError, KeyError, TypeError):  # the next measurement writes it afresh
        return None


def remember(what: str, hardware: Hardware, rate: float) -> None:
    """A disturbed run says nothing about the peak, so a lower rate changes nothing."""
    if rate > (recall(what, hardware) or 0):
        file = _file(what, hardware)
        file.parent.mkdir(exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps({"rate": rate, "hardware": hardware}))


def _file(what: str, hardware: Hardware) -> Path:
    digest = hashlib.sha256(json.dumps(hardware, sort_keys=True).encode()).hexdigest()[:32]
    return cache_dir() / "peaks" / f"{what}-{digest}.json"
