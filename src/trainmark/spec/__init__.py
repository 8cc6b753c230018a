"""One frozen Spec type per benchmark, and the registry of benchmarks."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmark.core.errors import unknown_name
from trainmark.spec.base import Spec
from trainmark.spec.options import Option, options_of


class Benchmark(NamedTuple):
    spec: str  # import string of its Spec type
    run: str  # import string of `run(spec, plan, report)` for a worker; empty if none runs it
    listed: bool = True  # offered by `trainmark run`
    extended: str = ""  # import string of a subclass of its Spec, with a front end's own options


def _hardware(spec: str, module: str) -> Benchmark:
    return Benchmark(
        f"trainmark.spec.hardware:{spec}", f"trainmark.benchmarks.hardware.{module}:run"
    )


BENCHMARKS = {
    "train": Benchmark(
        "trainmark.spec.train:TrainSpec",
        "trainmark.benchmarks.train:run",
        extended="trainmark.spec.tf_cnn:TfCnnSpec",
    ),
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
    "plan": Benchmark(
        "trainmark.spec.estimate:EstimateSpec",
        "trainmark.benchmarks.train.estimate:run",
        listed=False,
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
    base, extended = spec_type(benchmark), _extended_type(benchmark)
    own_keys = {each.key for each in options_of(extended)} - {each.key for each in options_of(base)}
    return (base if own_keys.isdisjoint(options) else extended).from_options(options)


def recorded_options(benchmark: str) -> tuple[Option, ...]:
    """Every option that one of this benchmark's Results may have been run with."""
    return options_of(_extended_type(benchmark))


def _extended_type(benchmark: str) -> type[Spec]:
    found: type[Spec] = pkgutil.resolve_name(
        BENCHMARKS[benchmark].extended or BENCHMARKS[benchmark].spec
    )
    return found
