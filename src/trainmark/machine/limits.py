"""The cores and memory that this process may really use. Needs no third-party package."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from trainmark.spec.notation import parse_count

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def read_words(path: Path) -> list[str]:
    """The words of a kernel file; none if this kernel lacks it."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Our group and its ancestors, under cgroup v1 or v2: a limit on any of them binds us."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (group, *group.parents))


def _quotas() -> dict[Path, float]:
    quotas = {}
    for folder in _cgroup_folders("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in read_words(folder / name)]
        if words and words[0].isdigit():
            quotas[folder] = int(words[0]) / int(words[1])
    return quotas


def cpu_quota() -> float | None:
    """In cores."""
    return min(_quotas().values(), default=None)


def throttled_seconds() -> float | None:
    """How long the tightest quota has held its group back, summed over the cores."""
    quotas = _quotas()
    words = read_words(min(quotas, key=quotas.__getitem__) / "cpu.stat") if quotas else []
    for label, scale in (("throttled_usec", 1e6), ("throttled_time", 1e9)):
        if label in words:
            return int(words[words.index(label) + 1]) / scale
    return None


def memory_limit() -> int | None:
    """In bytes."""
    files = ("memory.max", "memory.limit_in_bytes")
    words = [
        w for folder in _cgroup_folders("memory") for f in files for w in read_words(folder / f)
    ]
    # cgroup v1 writes "no limit" as a number near 2**63.
    return min((int(word) for word in words if word.isdigit() and int(word) < 2**60), default=None)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def allowed_cores() -> float:
    """Logical cores, under affinity and quota."""
    return min(len(allowed_cpus()), cpu_quota() or math.inf)


def usable_cores() -> int:
    return max(1, math.floor(allowed_cores()))


def physical_cores() -> list[set[int]]:
    """The allowed logical cores, grouped by the physical core that they are threads of."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores: dict[object, set[int]] = {}
    for cpu in sorted(allowed_cpus()):
        cores.setdefault(" ".join(read_words(Path(siblings.format(cpu)))) or cpu, set()).add(cpu)
    return list(cores.values())


def usable_physical_cores() -> int:
    """Two threads of one core share its vector units, so they count once."""
    return min(len(physical_cores()), usable_cores())


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    words = read_words(Path("/proc/vmstat"))
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def cpu_model() -> str:
    text = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|CPU implementer|CPU part)\s*: (.+)$", text, re.M))
    if "CPU part" in fields:  # Arm names no model
        return f"Arm {fields['CPU implementer']} part {fields['CPU part']}"
    return fields.get("model name") or platform.processor()


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory() -> int:
    """In bytes: the machine's, or our control group's limit if that is lower."""
    return int(min(physical_memory(), memory_limit() or math.inf))


def available_memory() -> int:
    words = read_words(Path("/proc/meminfo"))
    known = "MemAvailable:" in words
    free = int(words[words.index("MemAvailable:") + 1]) * 1024 if known else physical_memory()
    return min(free, memory_limit() or free)


def cache_bytes(cpus: list[int]) -> int:
    """Of all the caches that these cores reach; 0 if the kernel does not say."""
    sizes = {}
    for cpu in cpus:
        for cache in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            for size in read_words(cache / "size"):
                sharers = " ".join(read_words(cache / "shared_cpu_list"))
                sizes[cache.name, sharers] = 0 if size == "0K" else parse_count(size)
    return sum(sizes.values())
