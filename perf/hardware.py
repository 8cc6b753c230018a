"""The hardware benchmarks against plain C, the HPCG 3.1 reference and, on a GPU, bare copies."""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import alternate, print_header, print_row

import trainmark
from trainmark.machine.limits import usable_physical_cores

BYTES, ITERATIONS = 2**28, 30
SIDE, SWEEPS, PASSES = 4096, 100, 3
THREADS = usable_physical_cores()
TYPES = {"fp64": "double", "fp32": "float"}
DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")


def ours(benchmark, metrics, **options):
    with tempfile.TemporaryDirectory() as store:
        result = trainmark.run(benchmark, results=store, quiet=True, **options)
    assert result.status == "ok", result.error
    return [result.value(name) for name in metrics]


def output_of(*command, **options):
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    words = list(map(str, command))
    return subprocess.check_output(words, env=environment, text=True, **options)


def plain_c(*commands):
    return [float(output_of(*command).split()[0]) for command in commands]


def reference_hpcg(binary, side, seconds):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hpcg.dat").write_text(f"\n\n{side} {side} {side}\n{seconds}\n")
        output_of(binary, cwd=folder)
        (report,) = Path(folder).glob("HPCG-Benchmark*.txt")
        return [float(re.search(r"is VALID with a GFLOP/s rating of=(\S+)", report.read_text())[1])]


def bare_copies():
    """The driver's own, in the order of DIRECTIONS."""
    driver, pointer, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, ctypes.c_size_t(BYTES)

    def call(name, *arguments):
        assert not (code := getattr(driver, name)(*arguments)), f"{name} failed with {code}"

    context, host, first, second = pointer(), pointer(), pointer(), pointer()
    call("cuInit", 0)
    call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    call("cuMemAllocHost_v2", ctypes.byref(host), count)
    ctypes.memmove(host, os.urandom(BYTES), BYTES)
    for array in (first, second):
        call("cuMemAlloc_v2", ctypes.byref(array), count)
    rates = []
    for target, source, passes in ((first, host, 1), (host, first, 1), (second, first, 2)):
        for copies in (1, 400):  # the first warms up
            start = time.perf_counter()
            for _ in range(copies):
                call("cuMemcpyAsync", target, source, count, None)
            call("cuCtxSynchronize")
        rates.append(passes * copies * BYTES / (time.perf_counter() - start) / 1e9)
    call("cuCtxDestroy_v2", context)
    return rates


def compare(titles, own, baseline, rounds, *target):
    medians = alternate({"ours": own, "baseline": baseline}, rounds)
    for title, mine, theirs in zip(titles, medians["ours"], medians["baseline"], strict=True):
        print_ratio(title, mine, theirs, *target)


def print_ratio(title, mine, theirs, *target):
    print_row(title, f"{mine:,.2f}", f"{theirs:,.2f}", f"{mine / theirs:.2f}x", *target)


def cpu_rows(folder, rounds):
    built = {precision: folder / precision for precision in TYPES}
    for precision, name in TYPES.items():
        flags = ["-O3", "-march=native", "-fopenmp", f"-DREAL={name}", "-o", built[precision]]
        output_of("gcc", Path(__file__).with_suffix(".c"), *flags)
    on_cpu, kinds = {"device": "cpu", "threads": THREADS}, ("copy", "triad")
    compare(
        [f"STREAM {kind}, GB/s, against C" for kind in kinds],
        partial(ours, "bandwidth", kinds, size=BYTES, iterations=ITERATIONS, **on_cpu),
        partial(plain_c, *((built["fp64"], kind, BYTES // 8, 2 * ITERATIONS) for kind in kinds)),
        rounds,
    )
    metrics = [f"throughput_{precision}" for precision in TYPES]
    compare(
        [f"Stencil2D {SIDE}², {precision}, GFLOP/s, against C" for precision in TYPES],
        partial(ours, "stencil2d", metrics, size=SIDE, sweeps=SWEEPS, iterations=PASSES, **on_cpu),
        partial(plain_c, *((each, "stencil", SIDE, SWEEPS, PASSES) for each in built.values())),
        rounds,
    )


def hpcg_rows(binary, rounds, seconds):
    for side in (64, 104):
        options = {"size": side, "runtime": seconds, "device": "cpu", "threads": THREADS}
        compare(
            [f"HPCG {side}³, GFLOP/s, against the reference"],
            partial(ours, "hpcg", ["throughput"], **options),
            partial(reference_hpcg, binary, side, seconds),
            rounds,
        )


def transfer_rows(rounds):
    options = {"size": BYTES, "memory": "pinned", "device": "gpu", "devices": 1}
    compare(
        [f"GPU {name.replace('_', ' ')}, GB/s, against the driver" for name in DIRECTIONS],
        partial(ours, "bandwidth", DIRECTIONS, **options),
        bare_copies,
        rounds,
        "0.97x",
    )


def traffic_rows(device="gpu", copied=BYTES, side=8192, hpcg_side=160, seconds=5):
    """HPCG's default on a large GPU is 256³, whose reference solve alone takes minutes."""
    run = partial(ours, device=device, devices=1)
    (copy,) = run("bandwidth", ["device_to_device" if device == "gpu" else "copy"], size=copied)

    def row(title, rate, target):
        print_ratio(f"{device.upper()} {title}, GB/s, against the copy", rate, copy, target)

    rates = run("stencil2d", [f"bandwidth_{each}" for each in TYPES], size=side)
    for precision, rate in zip(TYPES, rates, strict=True):
        row(f"Stencil2D {side}², {precision}", rate, "0.8x")
    row(f"HPCG {hpcg_side}³", *run("hpcg", ["bandwidth"], size=hpcg_side, runtime=seconds), "0.6x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hpcg", type=Path, help="xhpcg 3.1: -O3 -march=native, OpenMP, no MPI")
    parser.add_argument("--hpcg-rounds", type=int, default=2)
    parser.add_argument("--hpcg-seconds", type=int, default=5)
    parser.add_argument("--gpu-only", action="store_true")
    given = parser.parse_args()
    print_header(
        "Measure",
        "trainmark",
        "Baseline",
        "Ratio",
        *(["Target"] if shutil.which("nvidia-smi") else []),
    )
    if not given.gpu_only:
        with tempfile.TemporaryDirectory() as scratch:
            cpu_rows(Path(scratch), given.rounds)
    if given.hpcg:
        hpcg_rows(given.hpcg.resolve(), given.hpcg_rounds, given.hpcg_seconds)
    if shutil.which("nvidia-smi"):
        transfer_rows(given.rounds)
        traffic_rows(seconds=given.hpcg_seconds)
