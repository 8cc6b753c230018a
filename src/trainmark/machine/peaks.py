"""The best rates measured so far, each filed under exactly the hardware that reached it."""

import hashlib
import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainmark.accelerators.cuda import Gpu
from trainmark.core.files import replacing
from trainmark.core.paths import cache_dir
from trainmark.machine import limits
from trainmark.machine.limits import physical_memory

Hardware = dict[str, Any]


@dataclass(frozen=True)
class Peak:
    rate: float
    measured: str  # in UTC, as a Result's `started`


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


def load_peak(what: str, hardware: Hardware) -> Peak | None:
    """A file without `measured` is from a version that kept disturbed rates too."""
    try:
        stored = json.loads(_file(what, hardware).read_text())
        return Peak(float(stored["rate"]), str(stored["measured"]))
    except (OSError, ValueError, KeyError, TypeError):  # the next measurement writes it afresh
        return None


def save_peak(what: str, hardware: Hardware, rate: float) -> None:
    """A lower rate changes nothing. Raises OSError if the cache cannot be written."""
    known = load_peak(what, hardware)
    if known is None or rate > known.rate:
        peak = Peak(rate, f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}")
        file = _file(what, hardware)
        file.parent.mkdir(exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps(asdict(peak) | {"hardware": hardware}))


def _file(what: str, hardware: Hardware) -> Path:
    digest = hashlib.sha256(json.dumps(hardware, sort_keys=True).encode()).hexdigest()[:32]
    return cache_dir() / "peaks" / f"{what}-{digest}.json"
