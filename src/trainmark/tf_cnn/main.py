"""The `tf_cnn_benchmarks` command."""

import logging
import signal
import sys
from collections.abc import Callable

from absl import flags

from trainmark.core.errors import RunError, UsageError
from trainmark.tf_cnn import benchmark_cnn, mlperf
from trainmark.tf_cnn.benchmark_cnn import BenchmarkCNN

_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


def main(other_benchmark: Callable[[BenchmarkCNN, int], None] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    values = flags.FlagValues()  # type: ignore[no-untyped-call]
    benchmark_cnn.define_flags(values)
    if _HELP & set(sys.argv):
        print(f"usage: tf_cnn_benchmarks [flags]\n{values.get_help()}")
        return
    try:
        if positional := values(sys.argv)[1:]:
            raise UsageError(f"Unknown positional arguments: {positional}. Write --flag=value.")
        params = benchmark_cnn.make_params_from_flags(values)
        if values.ml_perf_compliance_logging:
            mlperf.mlperf_log.LOGGER.addHandler(logging.StreamHandler(sys.stdout))
        with mlperf.mlperf_logger(values.ml_perf_compliance_logging, params.model):
            bench = BenchmarkCNN(benchmark_cnn.setup(params))
            bench.print_info()
            if other_benchmark:
                other_benchmark(bench, values.iters_per_step)
            else:
                bench.run()
    except (flags.Error, UsageError, RunError, OSError) as error:
        print(f"tf_cnn_benchmarks: {error}", file=sys.stderr)
        sys.exit(3 if isinstance(error, RunError | OSError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
