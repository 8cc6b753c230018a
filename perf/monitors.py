"""What the monitors cost, and what they catch."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
from harness import alternate, ours, print_header, print_row

from trainmark.core.events import encode
from trainmark.monitors import make_monitors
from trainmark.monitors.base import Monitor
from trainmark.monitors.sampler import MAX_POINTS, Track

MIB = 2**20
COST_SECONDS = 10

LONE = "import time; held = b'x' * 2**30; print(flush=True); time.sleep(600)"
FORKED = """
import os, time
held = b'x' * 2**30
if all(os.fork() for _ in range(8)):
    print(flush=True)
time.sleep(600)
"""
# Huge pages, so that taking the memory and giving it back are quick too.
SHORT_PEAK = """
import mmap, time
time.sleep(0.5)
with mmap.mmap(-1, 500 * 2**20, flags=mmap.MAP_PRIVATE) as held:
    held.madvise(mmap.MADV_HUGEPAGE)
    held[:: mmap.PAGESIZE] = bytes(len(held) // mmap.PAGESIZE)
    time.sleep(0.05)
time.sleep(0.5)
"""


def watch_command(store, *program):
    return [
        sys.executable,
        "-m",
        "trainmark",
        "watch",
        "--json",
        "--results",
        store,
        "--",
        *program,
    ]


def share_of_a_core(store, source):
    """Of the whole agent, watchdog included, once the program has settled."""
    command = watch_command(store, sys.executable, "-c", source)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as watching:
        watching.stderr.readline()
        time.sleep(1)
        (agent,) = psutil.Process(watching.pid).children()
        clock = ~agent.pid << 3 | 2  # its CPU clock
        before = time.clock_gettime(clock)
        time.sleep(COST_SECONDS)
        spent = time.clock_gettime(clock) - before
        watching.terminate()
        watching.communicate()
    return spent / COST_SECONDS


def short_peak(store):
    """As the series saw it, without the kernel's totals at the end."""
    command = watch_command(store, sys.executable, "-S", "-c", SHORT_PEAK)
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["monitors"]["memory"]["channels"]["used"]["peak"]


def bytes_of_a_day(gpus):
    """Every channel of every monitor, full of noise. A series is largest just before it halves,
    and no larger after a day than then, so this records one such round."""
    total = 0
    for monitor in make_monitors():
        devices = range(gpus if monitor.name == "gpu" else 1)
        names = [f"GPU-{index:036d}/{name}" for index in devices for name in monitor.channels]
        track = Track(Monitor(), 0.1)
        for index in range(2 * MAX_POINTS):
            track.add(index * 42.1234, {name: random.uniform(1e10, 9e10) for name in names})
        total += len(encode(track.to_event()))
    return total


def peak_after_a_day():
    track = Track(Monitor(), 0.1)
    for index in range(864_000):
        track.add(index / 10, {"x": 500 if index == 123_456 else 1})
    return max(track.to_event().channels["x"].peak)


def watch_true(store):
    start = time.perf_counter()
    subprocess.run(watch_command(store, "true"), capture_output=True, check=True)
    return time.perf_counter() - start


def resnet_slowdown():
    run = partial(ours, model="resnet50", batch_size=4, warmup=2, max_time=8, min_time=8)
    rates = alternate({"on": run, "off": partial(run, no_monitors=True)}, rounds=6)
    return 1 - rates["on"][0] / rates["off"][0]


if __name__ == "__main__":
    print_header("Measure", "Found")
    with tempfile.TemporaryDirectory() as store:
        seconds = statistics.median(watch_true(store) for _ in range(7))
        print_row("`watch -- true`", f"{seconds:.2f} s")
        for name, source in (("one process of 1 GiB", LONE), ("the same with 8 forks", FORKED)):
            print_row(f"Share of a core, {name}", f"{share_of_a_core(store, source):.2%}")
        print_row("A peak of 500 MiB for 50 ms", f"{short_peak(store) / MIB:.0f} MiB")
    print_row("A day's series, with 8 GPUs", f"{bytes_of_a_day(8) / 1e6:.1f} MB")
    print_row("One sample of 500 in a day of 1s", f"peak {peak_after_a_day()}")
    if "--quick" not in sys.argv:
        print_row("ResNet-50's slowdown", f"{resnet_slowdown():+.1%}")
