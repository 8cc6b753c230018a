"""The `tf_cnn_benchmarks` command."""

import logging
import sys
from collections.abc import Callable

from absl import flags

from trainmark.cli.exits import run_and_exit
from trainmark.core.errors import UsageError
from trainmark.store import Store
from trainmark.tf_cnn import benchmark_cnn, mlperf
from trainmark.tf_cnn.benchmark_cnn import BenchmarkCNN
from trainmark.tf_cnn.translate import named_framework

_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_USAGE = """usage: tf_cnn_benchmarks [flags]

The original's flags and output, measured by trainmark. Beside each flag is what
it becomes, often a flag of `trainmark run`. Each run is stored in
$TRAINMARK_RESULTS, or ./trainmark-results: see `trainmark results show`.
"""

Benchmark = Callable[[BenchmarkCNN, int], None]


def main(other_benchmark: Benchmark | None = None) -> None:
    run_and_exit("tf_cnn_benchmarks", lambda: _run(other_benchmark), flags.Error)


def flag_values() -> flags.FlagValues:
    values = flags.FlagValues()  # type: ignore[no-untyped-call]
    benchmark_cnn.define_flags(values)
    return values


def _run(other_benchmark: Benchmark | None) -> None:
    values = flag_values()
    if _HELP & set(sys.argv):
        print(_USAGE, values.get_help().partition(":")[2], sep="")  # without our module's name
        return
    with Store().command():
        _benchmark(values, other_benchmark)


def _benchmark(values: flags.FlagValues, other_benchmark: Benchmark | None) -> None:
    if positional := values(sys.argv)[1:]:
        raise UsageError(f"Unknown positional arguments: {positional}. Write --flag=value.")
    params = benchmark_cnn.make_params_from_flags(values)
    if other_benchmark and not named_framework(params):
        params = params._replace(framework="torch")  # the only one with an all-reduce benchmark
    if values.ml_perf_compliance_logging:
        mlperf.mlperf_log.LOGGER.addHandler(logging.StreamHandler(sys.stdout))
    with mlperf.mlperf_logger(values.ml_perf_compliance_logging, params.model):
        bench = BenchmarkCNN(benchmark_cnn.setup(params))
        bench.print_info()
        if other_benchmark:
            other_benchmark(bench, values.iters_per_step)
        else:
            bench.run()
