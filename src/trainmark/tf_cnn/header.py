"""The lines that say what is about to run."""

import importlib.metadata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainmark.frameworks import FRAMEWORKS
from trainmark.tf_cnn.translate import scores_during_training

if TYPE_CHECKING:
    from trainmark.tf_cnn.benchmark_cnn import BenchmarkCNN


def header_lines(bench: "BenchmarkCNN") -> Iterator[str]:
    for name, value in _fields(bench):
        yield f"{name + ':' if name else '':<12} {value}"
    yield "=" * 10


def _fields(bench: "BenchmarkCNN") -> Iterator[tuple[str, object]]:
    params, mode = bench.params, bench.params.variable_update
    activity = (
        "evaluation" if params.eval else "forward only" if params.forward_only else "training"
    )
    yield FRAMEWORKS[bench.framework].title, _version(bench.framework)
    yield "Model", bench.model.get_model_name()
    yield "Dataset", bench.dataset.name + " (synthetic)" * bench.dataset.use_synthetic_gpu_inputs()
    yield "Mode", activity + " + evaluation" * scores_during_training(params)
    yield "SingleSess", mode == "distributed_all_reduce"
    yield "Batch size", f"{bench.batch_size * bench.num_workers} global"
    yield "", f"{bench.model.get_batch_size()} per device"
    if params.batch_group_size > 1:
        yield (
            "",
            f"{params.batch_group_size} batches per prepocessing group",
        )  # the original's spelling
    yield "Num batches", bench.num_eval_batches if params.eval else bench.num_batches
    yield "Num epochs", f"{bench.num_eval_epochs if params.eval else bench.num_epochs:.2f}"
    yield "Devices", [f"/{bench.device}:{index}" for index in range(params.num_gpus)]
    yield "NUMA bind", False
    yield "Data format", bench.data_format
    yield "Optimizer", params.optimizer
    yield "Variables", mode
    if mode == "replicated" or mode.endswith("all_reduce"):
        yield "AllReduce", params.all_reduce_spec
    if params.job_name:
        yield "Sync", params.cross_replica_sync
    if params.staged_vars:
        yield "Staged vars", True
    if mode == "horovod":
        yield "Horovod on", bench.device


def _version(framework: str) -> str:
    """Major and minor. Importing the framework to ask would take seconds."""
    names = (
        framework,
        f"{framework}-cpu",
        f"{framework}-rocm",
        "tf-nightly" * (framework == "tensorflow"),
    )
    found = (
        each.version
        for name in names
        if name
        for each in importlib.metadata.distributions(name=name)
    )
    pinned = FRAMEWORKS[framework].requirement["cpu"].partition("==")[2]
    return ".".join((pinned or next(found, "unknown")).split(".")[:2])
