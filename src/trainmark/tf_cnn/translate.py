"""Params as the options of a Spec, part by part."""

import importlib.metadata
import importlib.util
import math
import os
from typing import Any

from trainmark.accelerators.nvml import gpu_facts, offers_gpu
from trainmark.core.errors import UsageError, unknown_name
from trainmark.frameworks import FRAMEWORKS
from trainmark.tf_cnn.cluster import Cluster, torch_only_flags
from trainmark.tf_cnn.datasets import ArrayDataset
from trainmark.tf_cnn.flags import Unset
from trainmark.tf_cnn.params import is_given, note, refuse_both, warn

MLPERF_MEANS = [123.68, 116.78, 103.94]
DURING_TRAINING = [
    f"eval_during_training_{when}"
    for when in ("every_n_steps", "every_n_epochs", "at_specified_steps", "at_specified_epochs")
]
_LAYOUTS = {"NHWC": "channels_last", "NCHW": "channels_first"}
_FOREVER = 1e9
_PREFERRED_FRAMEWORKS = ("tensorflow", "torch", "jax")


def named_framework(params: Any) -> str | None:
    name: str = params.framework or os.environ.get("TRAINMARK_FRAMEWORK", "").lower()
    if name and name not in FRAMEWORKS:
        raise unknown_name("framework", name, FRAMEWORKS)
    return name or None


def choose_framework(params: Any, cluster: Cluster, device: str, trains: bool) -> str:
    """The user's choice, or else the first installed one that can run these flags."""
    if named := named_framework(params):
        if flags := torch_only_flags(params, cluster, named, trains):
            raise UsageError(f"{flags} needs --framework=torch.")
        return named
    for name in filter(importlib.util.find_spec, _PREFERRED_FRAMEWORKS):
        if flags := torch_only_flags(params, cluster, name, trains):
            note(f"{flags} needs PyTorch, so {FRAMEWORKS[name].title} is not used.")
        elif name == "tensorflow" and device == "gpu" and _has_tensorflow_cpu():
            note("tensorflow-cpu cannot use a GPU, so TensorFlow is not used.")
        else:
            return name
    return "torch"  # whose worker says how to install it


def _has_tensorflow_cpu() -> bool:
    """And no other build: the packages overwrite each other's files."""
    builds = ("tensorflow", "tensorflow-cpu", "tensorflow-rocm")
    installed = [name for name in builds if list(importlib.metadata.distributions(name=name))]
    return installed == ["tensorflow-cpu"]


def choose_device(params: Any) -> str:
    if isinstance(params.device, Unset):
        return "gpu" if offers_gpu(gpu_facts(), os.environ) else "cpu"
    return str(params.device.lower())


def choose_data_format(params: Any, framework: str) -> str:
    best = "NCHW" if framework == "mxnet" else "NHWC"
    if isinstance(params.data_format, Unset) or params.data_format == best:
        return best
    if framework == "torch":
        return str(params.data_format)
    warn(
        f"--data_format={params.data_format} is ignored. {FRAMEWORKS[framework].title} runs {best}."
    )
    return best


def check_combinations(params: Any) -> None:
    refuse_both(params, "num_batches", "num_epochs")
    refuse_both(params, "num_eval_batches", "num_eval_epochs")
    refuse_both(params, "save_model_secs", "save_model_steps")
    refuse_both(params, "eval", "forward_only")
    refuse_both(params, "trace_file", "tfprof_file")
    for index, name in enumerate(DURING_TRAINING):
        refuse_both(params, name, *DURING_TRAINING[:index], "eval", "forward_only", "job_name")
    if params.stop_at_top_1_accuracy and not evaluates_during_training(params):
        raise UsageError("--stop_at_top_1_accuracy needs one of --eval_during_training_*.")
    for name in ("num_gpus", "display_every", "batch_group_size"):
        if getattr(params, name) < 1:
            raise UsageError(f"--{name} must be at least 1.")


def evaluates_during_training(params: Any) -> bool:
    return any(is_given(params, name) for name in DURING_TRAINING)


def batch_count(batches: int | None, epochs: float | None, examples: int, batch: int) -> int | None:
    return math.ceil(epochs * examples / batch) if epochs else batches


def warmup_steps(params: Any) -> int:
    steps = params.num_warmup_batches
    steps = max(10, 5 * (params.autotune_threshold or 1) ** 2) if steps is None else steps
    return int(-(-steps // params.batch_group_size) * params.batch_group_size)


def machine_options(params: Any, data_format: str) -> dict[str, Any]:
    env = {"TF_NUM_INTEROP_THREADS": params.num_inter_threads} if params.num_inter_threads else {}
    if params.mkl:
        env |= {
            f"KMP_{name}".upper(): getattr(params, f"kmp_{name}")
            for name in ("blocktime", "settings", "affinity")
        }
    if params.allow_growth is not None:
        env["TF_FORCE_GPU_ALLOW_GROWTH"] = str(params.allow_growth).lower()
    return {
        "env": env,
        "threads": params.num_intra_threads or None,
        "seed": params.tf_random_seed,
        "preset": "tuned" if params.enable_optimizations else "stock",
        "precision": "fp16" if params.use_fp16 else "tf32" if params.tf32 else "fp32",
        "compile": params.xla or params.xla_compile or None,
        "layout": _LAYOUTS[data_format],
        "label": {"benchmark_test_id": params.benchmark_test_id}
        if params.benchmark_test_id
        else {},
    }


def data_options(params: Any, dataset: Any, batch: int, workers: int) -> dict[str, Any]:
    if isinstance(dataset, ArrayDataset):
        return dataset.options(batch, workers)
    options: dict[str, Any] = {}
    if params.ml_perf:
        options = {"pixel_mean": MLPERF_MEANS, "pixel_std": 1}
    if dataset.use_synthetic_gpu_inputs():
        return options
    if not getattr(dataset, "data_dir", None):
        raise UsageError(
            "A custom data set needs a data_dir, synthetic inputs, or to be an ArrayDataset."
        )
    depths = (
        params.batch_group_size,
        params.datasets_prefetch_buffer_size,
        params.multi_device_iterator_max_buffer_size,
    )
    return options | {
        "data": dataset.data_dir,
        "label_offset": 0,
        "distortions": params.distortions and not params.eval,
        "resize": params.resize_method,
        "loader_threads": params.datasets_num_private_threads or None,
        "prefetch": max(2, *depths) if params.datasets_use_prefetch else 0,
    }


def checkpoint_options(params: Any) -> dict[str, Any]:
    if params.eval and not params.train_dir:
        raise UsageError("--eval needs --train_dir.")
    if not params.train_dir:
        return {}
    if params.eval:
        follow = _FOREVER if params.eval_interval_secs > 0 else None
        return {"checkpoint_dir": params.train_dir, "eval": True, "eval_follow": follow}
    return {
        "checkpoint_dir": params.train_dir,
        "checkpoint_every": params.save_model_steps or None,
        "checkpoint_seconds": params.save_model_secs or None,
        "checkpoint_keep": params.max_ckpts_to_keep or int(_FOREVER),
        "steps_include_resumed": True,
    }


def during_training_options(params: Any, per_epoch: float) -> dict[str, Any]:
    every_steps, every_epochs, at_steps, at_epochs = (getattr(params, n) for n in DURING_TRAINING)
    try:
        at = [*map(int, at_steps), *(math.ceil(float(epoch) * per_epoch) for epoch in at_epochs)]
    except ValueError as error:
        raise UsageError(f"--eval_during_training_at_specified_* takes numbers: {error}") from None
    target = params.stop_at_top_1_accuracy
    return {
        "eval_every": f"{every_epochs:f}epochs" if every_epochs else every_steps,
        "eval_at": at,
        "target_accuracy": target if target and target <= 1 else None,
    }
