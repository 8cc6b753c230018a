"""The original's 137 flags: each one's type, default, and what becomes of it here."""

from typing import Any, Literal, NamedTuple


class Unset(str):
    """A default that equals the original's, yet shows that the caller chose nothing."""


class Flag(NamedTuple):
    kind: Any  # bool, int, float, str, list, or a tuple of choices
    default: Any
    meaning: str = ""
    fate: Literal["honoured", "ignored", "refused"] = "honoured"
    least: float | None = None
    most: float | None = None


def _ignored(reason: str, **flags: tuple[Any, Any]) -> dict[str, Flag]:
    return {name: Flag(kind, default, reason, "ignored") for name, (kind, default) in flags.items()}


def _refused(kind: Any, default: Any, reason: str) -> Flag:
    return Flag(kind, default, reason, "refused")


_DEVICES = ("cpu", "gpu", "CPU", "GPU")
MODES = (
    "parameter_server",
    "replicated",
    "distributed_replicated",
    "independent",
    "distributed_all_reduce",
    "collective_all_reduce",
    "horovod",
)

FLAGS: dict[str, Flag] = {
    "model": Flag(str, "trivial", "`--model`, by the original's names"),
    "batch_size": Flag(int, 0, "`--batch-size`; 0 is the original's for the model"),
    "num_batches": Flag(int, None, "`--steps`, less a checkpoint's steps; 100 if unset"),
    "num_epochs": Flag(float, None, "`--steps`, from the counted examples"),
    "num_warmup_batches": Flag(int, None, "`--warmup`; 10 if unset"),
    "autotune_threshold": Flag(int, None, "Raises the default warm-up to 5 times its square"),
    "forward_only": Flag(bool, False, "`--forward-only`"),
    "num_gpus": Flag(int, 1, "`--devices`"),
    "device": Flag(_DEVICES, Unset("gpu"), "`--device`; unset, the GPUs if there are any"),
    "tf_random_seed": Flag(int, 1234, "`--seed`"),
    "display_every": Flag(int, 10, "Steps for each line"),
    "display_perf_ewma": Flag(float, None, "Smooths the lines' speed", least=0, most=1),
    "print_training_accuracy": Flag(bool, False, "`--train-accuracy`"),
    "loss_type_to_report": Flag(
        ("base_loss", "total_loss"), "total_loss", "With the L2 term or not"
    ),
    "eval": Flag(bool, False, "`--eval`"),
    "eval_interval_secs": Flag(int, 0, "Above 0, scores each new checkpoint until it is stopped"),
    "eval_batch_size": Flag(int, 0, "`--eval-batch-size`"),
    "num_eval_batches": Flag(int, None, "`--eval-batches`"),
    "num_eval_epochs": Flag(float, None, "`--eval-batches`, from the counted examples"),
    "eval_during_training_every_n_steps": Flag(int, None, "`--eval-every`", least=1),
    "eval_during_training_every_n_epochs": Flag(float, None, "`--eval-every`"),
    "eval_during_training_at_specified_steps": Flag(list, [], "`--eval-at`"),
    "eval_during_training_at_specified_epochs": Flag(list, [], "`--eval-at`"),
    "stop_at_top_1_accuracy": Flag(float, None, "`--target-accuracy`"),
    "optimizer": Flag(
        ("momentum", "sgd", "rmsprop", "adam"), "sgd", "`--optimizer`, in TensorFlow's form"
    ),
    "momentum": Flag(float, 0.9, "`--momentum`, with `--nesterov`"),
    "rmsprop_decay": Flag(float, 0.9, "`--rmsprop-decay`"),
    "rmsprop_momentum": Flag(float, 0.9, "`--momentum`"),
    "rmsprop_epsilon": Flag(float, 1.0, "`--epsilon`"),
    "adam_beta1": Flag(float, 0.9, "`--beta1`"),
    "adam_beta2": Flag(float, 0.999, "`--beta2`"),
    "adam_epsilon": Flag(float, 1e-8, "`--epsilon`"),
    "gradient_clip": Flag(float, None, "`--clip-value`, with `--clip-decay`"),
    "weight_decay": Flag(float, 4e-5, "`--weight-decay`"),
    "init_learning_rate": Flag(float, None, "`--learning-rate`"),
    "piecewise_learning_rate_schedule": Flag(str, None, "`--schedule piecewise`"),
    "num_epochs_per_decay": Flag(float, 0, "`--lr-period`"),
    "learning_rate_decay_factor": Flag(float, 0, "`--lr-factor`"),
    "minimum_learning_rate": Flag(float, 0, "`--lr-final`"),
    "num_learning_rate_warmup_epochs": Flag(float, 0, "`--lr-warmup`, from zero"),
    "resnet_base_lr": Flag(float, None, "A ResNet's rate at batch 256"),
    "data_dir": Flag(str, None, "`--data`"),
    "data_name": Flag(str, None, "`--dataset`: imagenet or cifar10"),
    "distortions": Flag(bool, False, "`--distortions`"),
    "resize_method": Flag(str, "bilinear", "`--resize`; round_robin and crop are refused"),
    "ml_perf": Flag(bool, False, "`--pixel-mean 123.68,116.78,103.94 --pixel-std 1`"),
    "train_dir": Flag(str, None, "`--checkpoint-dir`"),
    "save_model_secs": Flag(int, 0, "`--checkpoint-seconds`"),
    "save_model_steps": Flag(int, None, "`--checkpoint-every`"),
    "max_ckpts_to_keep": Flag(int, 5, "`--checkpoint-keep`"),
    "variable_update": Flag(MODES, "parameter_server", "`--strategy` and `--gradient-scale`"),
    "local_parameter_device": Flag(_DEVICES, "gpu", "`--parameter-device`"),
    "cross_replica_sync": Flag(bool, True, "False is `--asynchronous`"),
    "variable_consistency": Flag(("strong", "relaxed"), "strong", "relaxed is `--late-gradients`"),
    "staged_vars": Flag(bool, False, "`--staged`"),
    "job_name": Flag(("ps", "worker", "controller", ""), "", "This task's role"),
    "ps_hosts": Flag(str, "", "Counts the servers"),
    "worker_hosts": Flag(str, "", "Counts the workers; the first is the `--rendezvous`"),
    "controller_host": Flag(str, None, "Says that there is a controller"),
    "task_index": Flag(int, 0, "`--host-rank`, within the role"),
    "all_reduce_spec": Flag(str, None, "`--all-reduce-spec`"),
    "hierarchical_copy": Flag(bool, False, "`--hierarchical-copy`"),
    "gradient_repacking": Flag(int, 0, "`--repack`", least=0),
    "compact_gradient_transfer": Flag(bool, True, "`--transfer fp16`, with use_fp16 on PyTorch"),
    "agg_small_grads_max_bytes": Flag(int, 0, "`--merge-small`"),
    "agg_small_grads_max_group": Flag(int, 10, "`--merge-group`"),
    "use_fp16": Flag(bool, False, "`--precision fp16`; else fp32"),
    "fp16_vars": Flag(bool, False, "`--fp16-variables`"),
    "fp16_loss_scale": Flag(float, None, "`--loss-scale` or `--initial-loss-scale`; 128 if unset"),
    "fp16_enable_auto_loss_scale": Flag(bool, False, "A dynamic loss scale"),
    "fp16_inc_loss_scale_every_n": Flag(int, 1000, "`--loss-scale-period`"),
    "xla": Flag(bool, False, "`--compile`"),
    "xla_compile": Flag(bool, False, "`--compile`"),
    "enable_optimizations": Flag(bool, True, "False is `--preset stock`"),
    "data_format": Flag(("NHWC", "NCHW"), Unset("NCHW"), "`--layout`; unset, the framework's best"),
    "datasets_num_private_threads": Flag(int, None, "`--loader-threads`"),
    "datasets_use_prefetch": Flag(bool, True, "False is `--prefetch 0`"),
    "datasets_prefetch_buffer_size": Flag(int, 1, "`--prefetch`, if above 2"),
    "multi_device_iterator_max_buffer_size": Flag(int, 1, "`--prefetch`, if above 2"),
    "batch_group_size": Flag(int, 1, "`--prefetch`, if above 2; warm-up rounds up to a multiple"),
    "num_intra_threads": Flag(int, None, "`--threads`"),
    "num_inter_threads": Flag(int, 0, "Sets TF_NUM_INTEROP_THREADS"),
    "mkl": Flag(bool, False, "Sets the KMP variables"),
    "kmp_blocktime": Flag(int, 0, "KMP_BLOCKTIME, with mkl"),
    "kmp_settings": Flag(int, 1, "KMP_SETTINGS, with mkl"),
    "kmp_affinity": Flag(str, "granularity=fine,verbose,compact,1,0", "KMP_AFFINITY, with mkl"),
    "allow_growth": Flag(bool, None, "Sets TF_FORCE_GPU_ALLOW_GROWTH"),
    "trace_file": Flag(str, "", "`--trace`"),
    "tfprof_file": Flag(str, None, "`--trace`"),
    "graph_file": Flag(str, None, "Writes the layer graph as JSON"),
    "benchmark_log_dir": Flag(str, None, "Writes metric.log, and the Result as benchmark_run.log"),
    "benchmark_test_id": Flag(str, None, "`--label benchmark_test_id=…`"),
    "gpu_memory_frac_for_testing": Flag(
        float, 0, "It is for the original's own tests", "ignored", least=0
    ),
    "backbone_model_path": _refused(str, None, "There is no ssd300"),
    "collect_eval_results_async": _refused(bool, False, "There is no ssd300"),
    "trt_mode": _refused(("", "FP32", "FP16", "INT8"), "", "There is no TensorRT"),
    "datasets_repeat_cached_sample": _refused(bool, False, "Leave out data_dir for synthetic data"),
    "input_preprocessor": _refused(str, "default", "There is one pipeline"),
    **_ignored(
        "It tunes TensorFlow 1's GPU runtime",
        gpu_thread_mode=(str, "gpu_private"),
        per_gpu_thread_count=(int, 0),
        use_unified_memory=(bool, None),
        timestamped_allocator=(bool, False),
        gpu_kt_max_interval=(int, 0),
        gpu_kt_max_bytes=(int, 0),
        gpu_kt_max_pending=(int, 0),
        winograd_nonfused=(bool, True),
        batchnorm_persistent=(bool, True),
        force_gpu_compatible=(bool, False),
        sync_on_finish=(bool, False),
        use_numa_affinity=(bool, False),
    ),
    **_ignored(
        "It shapes a TensorFlow 1 graph or session",
        use_tf_layers=(bool, True),
        use_resource_vars=(bool, False),
        rewriter_config=(str, None),
        compute_lr_on_cpu=(bool, False),
        allreduce_merge_scope=(int, 1),
        partitioned_graph_file_prefix=(str, None),
        debugger=(str, None),
        use_python32_barrier=(bool, False),
        single_l2_loss_op=(bool, False),
        sparse_to_dense_grads=(bool, False),
        freeze_when_forward_only=(bool, False),
        trt_max_workspace_size_bytes=(int, 4 << 30),
        use_chrome_trace_format=(bool, True),
    ),
    **_ignored(
        "It tunes the original's input pipeline",
        use_datasets=(bool, True),
        distort_color_in_yiq=(bool, True),
        datasets_use_caching=(bool, False),
        datasets_parallel_interleave_cycle_length=(int, None),
        datasets_parallel_interleave_prefetch=(int, None),
        datasets_sloppy_parallel_interleave=(bool, False),
        fuse_decode_and_crop=(bool, True),
    ),
    **_ignored(
        "NCCL and Gloo choose their own routes",
        server_protocol=(str, "grpc"),
        horovod_device=(str, ""),
        network_topology=(("dgx1", "gcp_v100"), "dgx1"),
        gpu_indices=(str, ""),
    ),
    **_ignored(
        "No TensorBoard summaries are written; the Result's events have every loss",
        summary_verbosity=(int, 0),
        save_summaries_steps=(int, 0),
        eval_dir=(str, "/tmp/tf_cnn_benchmarks/eval"),
    ),
}

OWN_FLAGS = {
    "tf32": Flag(
        bool, False, "Ours. `--precision tf32`, which TensorFlow 2 uses unasked from Ampere on"
    ),
    "framework": Flag(
        ("torch", "jax", "tensorflow", "mxnet"),
        None,
        "Ours. Else $TRAINMARK_FRAMEWORK; else the first of TensorFlow, PyTorch and JAX that is "
        "installed and can run the flags",
    ),
}
COMMAND_LINE_FLAGS = {
    "ml_perf_compliance_logging": Flag(bool, False, "Prints MLPerf v0.5's tags"),
    "iters_per_step": Flag(int, 5, "Reductions in a step of the all-reduce benchmark", least=1),
    "flush_stdout": Flag(bool, False, "Lines are always flushed"),
}
