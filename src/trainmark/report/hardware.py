"""A summary's lines about the hardware benchmarks, and about the share of their peaks."""

from collections.abc import Iterator

from trainmark.core.result import Result
from trainmark.report.text import amount, duration, number

HARDWARE = ("bandwidth", "matmul", "stencil2d", "hpcg")

# The metrics that stand beside the headline, and their short names.
FIGURES = {
    "triad": "Triad",
    "copy": "Copy",
    "host_to_device": "To GPU",
    "device_to_host": "From GPU",
    "device_to_device": "Within GPU",
    "between_devices": "GPU to GPU",
    "host_to_device_pageable": "To, paged",
    "device_to_host_pageable": "From, paged",
} | {f"throughput_{each}": each for each in ("fp64", "fp32", "tf32", "bf16", "fp16")}


def hardware_work(result: Result, whole_sweep: bool) -> str:
    spec, size = result.spec, [] if whole_sweep else result.spec["size"]
    parts: list[str | None]
    if result.benchmark == "bandwidth":
        kind = f"host to device, {spec['memory']}" if spec["memory"] else None
        kind = "STREAM triad" if spec["device"] == "cpu" else kind
        parts = ["bandwidth", kind, *(f"{each:,} bytes" for each in size[:1])]
    elif result.benchmark == "hpcg":
        parts = ["HPCG", "×".join(map(str, spec["size"])) + " a rank" if spec["size"] else None]
    elif result.benchmark == "matmul":
        parts = ["matrix products", spec["precision"], *(f"{n}×{n}" for n in size[:1])]
    else:
        grid = (f"{n}×{n} a rank" for n in size[:1])
        parts = ["Stencil2D", spec["precision"], *grid, f"{spec['sweeps']:,} sweeps a pass"]
    return ", ".join(filter(None, parts))


def peak_text(result: Result) -> str | None:
    """The peak behind `mfu` or `bandwidth_share`, if the Result has one and records it."""
    peak = result.diagnosis.get("peak")
    if not (peak and (result.value("mfu") or result.value("bandwidth_share"))):
        return None
    benchmark = "matmul" if result.value("mfu") else "bandwidth"
    when = peak["measured"][:16].replace("T", " ")
    return f"{amount(peak['value'], peak['unit'])}, the peak of `run {benchmark}` on {when} UTC"


def hardware_lines(result: Result) -> Iterator[tuple[str, str]]:
    value, peak = result.value, peak_text(result) or "a peak that this run did not record"
    if share := value("mfu"):
        yield "MFU", f"{share:.1%} of {peak}"
    if result.benchmark not in HARDWARE:
        return
    for name, title in FIGURES.items():
        if value(name):
            yield title, "; ".join(_figure(result, name))
    if raw := value("raw_throughput"):
        preparation = duration((value("setup_time") or 0) + (value("optimization_time") or 0))
        penalties = f"{number(value('iterations'))} iterations a set and {preparation} of set-up"
        yield "Raw", f"{number(raw)} GFLOP/s, before the penalties for {penalties}"
    if traffic := value("bandwidth"):
        share = value("bandwidth_share")
        against = f"{share:.0%} of {peak}" if share else "`run bandwidth` gives its peak"
        yield "Traffic", f"{number(traffic)} GB/s; {against}"


def _figure(result: Result, name: str) -> Iterator[str]:
    value, precision = result.value, name.removeprefix("throughput")
    yield f"{number(value(name))} {result.metrics[name].unit}"
    if value(f"{name}_min"):
        low, high, mean, spread = (
            number(value(f"{name}_{each}")) for each in ("min", "max", "mean", "stddev")
        )
        yield f"{low} to {high}, mean {mean}, deviation {spread}"
    if alone := [rate for rank in result.ranks if (rate := value(f"{name}_rank_{rank['rank']}"))]:
        yield f"each alone {', '.join(map(number, alone))}"
    if side := value(f"size{precision}"):
        yield f"{side:.0f}×{side:.0f}"
    if share := value(f"bandwidth_share{precision}"):
        yield f"{share:.0%} of the peak bandwidth"
