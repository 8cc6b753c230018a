"""The frameworks, described without importing them."""

from collections.abc import Mapping
from typing import NamedTuple

# Set by the agent when `--device auto` must end up on a GPU.
GPU_EXPECTED_VARIABLE = "TRAINMARK_GPU_EXPECTED"


class Framework(NamedTuple):
    title: str
    runtime: str  # import string of its Runtime
    precisions: Mapping[str, tuple[str, ...]]  # by device
    thread_variables: tuple[str, ...]
    install: str  # the command that mends its absence
    requirement: Mapping[str, str]  # by device, for an environment that we build
    provided_by: str  # a pattern for the names of packages that bring it
    constraints: tuple[str, ...] = ()  # what else that environment gets
    python: str | None = None  # if set, it always gets an environment of its own, on this Python
    tuned_environment: Mapping[str, str] = {}
    threads_per_device: bool = False  # or its CPU devices share one pool
    missing_layers: tuple[str, ...] = ()  # kinds and activation functions


_ALL = {"cpu": ("fp32", "bf16", "fp16"), "gpu": ("fp32", "tf32", "bf16", "fp16")}
_LLAMA_LAYERS = ("rms_norm", "rope", "grouped_attention")

FRAMEWORKS = {
    "torch": Framework(
        "PyTorch",
        "trainmark.frameworks.torch.runtime:TorchRuntime",
        _ALL | {"gpu": (*_ALL["gpu"], "fp8")},
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS"),
        "pip install torch",
        {"cpu": "torch", "gpu": "torch"},
        "torch",
        threads_per_device=True,
    ),
    "jax": Framework(
        "JAX",
        "trainmark.frameworks.jax.runtime:JaxRuntime",
        _ALL,
        ("NPROC",),
        "pip install jax",
        {"cpu": "jax", "gpu": "jax[cuda12]"},
        "jax",
    ),
    "tensorflow": Framework(
        "TensorFlow",
        "trainmark.frameworks.tensorflow.runtime:TensorFlowRuntime",
        _ALL,
        ("TF_NUM_INTRAOP_THREADS",),
        "pip install tensorflow",
        {"cpu": "tensorflow", "gpu": "tensorflow[and-cuda]"},
        "tensorflow(-cpu|-rocm|-aarch64)?|tf-nightly(-cpu)?",
        tuned_environment={"TF_ENABLE_ONEDNN_OPTS": "1"},
        missing_layers=_LLAMA_LAYERS,
    ),
    "mxnet": Framework(
        "MXNet",
        "trainmark.frameworks.mxnet.runtime:MXNetRuntime",
        {"cpu": ("fp32",), "gpu": ("fp32", "fp16")},
        ("OMP_NUM_THREADS",),
        "pip install mxnet==1.9.1 'numpy<1.24'",
        {"cpu": "mxnet==1.9.1", "gpu": "mxnet-cu117==1.9.1"},
        r"mxnet(-cu\d+|-native|-mkl)?",
        constraints=("numpy>=1.23,<1.24",),
        python=">=3.10,<3.12",
        threads_per_device=True,
        missing_layers=("layer_norm", "gelu_tanh", *_LLAMA_LAYERS),
    ),
}
