"""The host's memory and caches. Needs no third-party package."""

import os
from pathlib import Path

from trainmark.core.reduction_spec import parse_count
from trainmark.machine.limits import memory_limit, read_words


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
