"""One frozen Spec type per benchmark, and the registry of benchmarks."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmark.core.errors import unknown_name
from trainmark.spec.base import Spec


class Benchmark(NamedTuple):
    spec: str  # import string of its Spec type
    run: str  # import string of `run(spec, report)`, which a worker calls; empty if none does
    listed: bool = True  # offered by `trainmark run`


def _hardware(spec: str, module: str) -> Benchmark:
    return Benchmark(
        f"trainmark.spec.hardware:{spec}", f"trainmark.benchmarks.hardware.{module}:run"
    )


BENCHMARKS = {
    "train": Benchmark("trainmark.spec.train:TrainSpec", "trainmark.benchmarks.train:run"),
    "input": Benchmark("trainmark.spec.input:InputSpec", "trainmark.benchmarks.input:run"),
    "allreduce": Benchmark(
        "trainmark.spec.hardware:AllReduceSpec", "trainmark.benchmarks.allreduce:run"
    ),
    "bandwidth": _hardware("BandwidthSpec", "bandwidth"),
    "matmul": _hardware("MatmulSpec", "matmul"),
    "stencil2d": _hardware("Stencil2DSpec", "stencil"),
    "hpcg": _hardware("HpcgSpec", "hpcg"),
    "info": Benchmark(
        "trainmark.spec.base:InfoSpec", "trainmark.benchmarks.info:run", listed=False
    ),
    "verify": Benchmark(
        "trainmark.spec.train:VerifySpec", "trainmark.benchmarks.verify:run", listed=False
    ),
    "watch": Benchmark("trainmark.spec.watch:WatchSpec", "", listed=False),
}
LISTED_BENCHMARKS = [name for name, benchmark in BENCHMARKS.items() if benchmark.listed]


def spec_type(benchmark: str) -> type[Spec]:
    if benchmark not in BENCHMARKS:
        raise unknown_name("benchmark", benchmark, LISTED_BENCHMARKS)
    found: type[Spec] = pkgutil.resolve_name(BENCHMARKS[benchmark].spec)
    return found


def make_spec(benchmark: str, options: Mapping[str, Any]) -> Spec:
    return spec_type(benchmark).from_options(options)
