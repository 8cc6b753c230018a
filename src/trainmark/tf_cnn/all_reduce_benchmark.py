"""The original's benchmark of the all-reduce alone."""

from trainmark.core.errors import UsageError
from trainmark.spec.hardware import AllReduceSpec
from trainmark.tf_cnn import benchmark_cnn
from trainmark.tf_cnn.cluster import reduction_options
from trainmark.tf_cnn.params import note
from trainmark.tf_cnn.translate import named_framework


@benchmark_cnn.as_command()
def run_benchmark(bench_cnn: benchmark_cnn.BenchmarkCNN, num_iters: int) -> None:
    """Time steps of `num_iters` reductions of tensors shaped like the model's weights."""
    params, log = bench_cnn.params, benchmark_cnn.log_fn
    if (params.variable_update, params.variable_consistency) != ("replicated", "strong"):
        raise UsageError(
            "This benchmark needs --variable_update=replicated, with strong consistency."
        )
    if named_framework(params) not in (None, "torch"):
        raise UsageError("This benchmark needs --framework=torch.")
    if bench_cnn.framework != "torch":
        note("This benchmark runs on PyTorch.")
    graph, _ = bench_cnn.model.build(bench_cnn.dataset.num_classes)
    spec = AllReduceSpec(
        model=bench_cnn.model.get_model_name(),
        graph=graph.data,
        device=bench_cnn.device,  # type: ignore[arg-type]
        devices=params.num_gpus,
        steps=bench_cnn.num_batches * num_iters,
        warmup=bench_cnn.num_warmup_batches * num_iters,
        **reduction_options(params, bench_cnn.cluster, "torch"),
    )
    log("Running all-reduce ops")
    result = benchmark_cnn.run_spec(spec, lambda event: None)
    log(f"Average time per step: {(result.value('step_time_mean') or 0) * num_iters:.6f}")


if __name__ == "__main__":
    from trainmark.tf_cnn.main import main

    main(run_benchmark)
