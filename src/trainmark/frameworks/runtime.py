"""A framework once it is imported: its device, its versions, and its trainer."""

import dataclasses
import os
import pkgutil
import platform
import sys
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np

from trainmark.accelerators.cuda import Gpu, cuda_device
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.reporter import Reporter
from trainmark.core.result import GpuInfo, Machine, Software
from trainmark.frameworks import FRAMEWORKS, GPU_EXPECTED_VARIABLE
from trainmark.machine.limits import allowed_cpus
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.trainer import Trainer


class Runtime(ABC):
    gpu: Gpu | None = None

    def __init__(self, spec: Spec, plan: Plan, communicator: Communicator) -> None:
        self.framework, self.communicator = FRAMEWORKS[spec.framework], communicator
        self.device_count = plan.devices

    @property
    def device(self) -> Literal["cpu", "gpu"]:
        return "gpu" if self.gpu else "cpu"

    @abstractmethod
    def versions(self) -> dict[str, Any]:
        """`framework_version`, and those of the libraries under it."""

    @abstractmethod
    def sees_gpu(self) -> bool: ...

    @abstractmethod
    def choose_layout(self, spec: TrainSpec) -> str: ...

    @abstractmethod
    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        """Refuses a --compile or --no-compile that cannot be honoured."""

    @abstractmethod
    def trainer(self, config: TrainConfig, model: Any, /) -> Trainer:
        """For a layer graph. PyTorch also takes modules."""

    def describe_gpu(self) -> Gpu:
        return cuda_device()

    def threads(self) -> int:
        return threads_in(self.framework.thread_variables[0])

    def only_layout(self, spec: TrainSpec, layout: str) -> str:
        if spec.layout not in ("auto", layout):
            raise UsageError(f"{self.framework.title} supports only --layout {layout}.")
        return layout

    def precisions(self) -> list[str]:
        """Those that it trains in on this device, the default first."""
        offered = list(self.framework.precisions[self.device])
        if self.gpu and self.gpu.compute_capability < 8:
            return [each for each in offered if each not in ("tf32", "bf16")]
        return sorted(offered, key=lambda each: each != "bf16") if self.gpu else offered

    def choose_precision(self, asked: str | None) -> str:
        offered = self.precisions()
        precision = asked or offered[0]
        if precision not in offered:
            where = self.gpu.name if self.gpu else "a CPU"
            raise UsageError(
                f"{self.framework.title} does not support {precision} on {where}. "
                f"Use --precision {' or '.join(offered)}."
            )
        _refuse_overrides(precision, self.device)
        return precision


def import_runtime(spec: Spec) -> type[Runtime]:
    framework = FRAMEWORKS[spec.framework]
    try:
        found: type[Runtime] = pkgutil.resolve_name(framework.runtime)
    except ModuleNotFoundError as error:
        if error.name != spec.framework:
            raise
        raise UsageError(
            f"{framework.title} is not installed for {sys.executable}. Run `{framework.install}` "
            f"there, or add `--with {spec.framework}` to measure it in an environment of its own."
        ) from None
    return found


def start_runtime(
    spec: Spec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> Runtime:
    """Import the framework, choose the device, and report what was found."""
    framework = FRAMEWORKS[spec.framework]
    report.progress(f"Loading {framework.title}")
    runtime = import_runtime(spec)(spec, plan, communicator)
    if plan.device != "cpu" and runtime.sees_gpu():
        runtime.gpu = runtime.describe_gpu()
    elif plan.device == "gpu" or os.environ.get(GPU_EXPECTED_VARIABLE):
        wanted = "--device gpu was asked for" if plan.device == "gpu" else "This machine has a GPU"
        raise UsageError(
            f"{wanted}, but {framework.title} finds no usable GPU. `trainmark info` shows what is "
            "missing; `--device cpu` measures the CPU."
        )
    software = python_facts().merged({"framework": spec.framework} | runtime.versions())
    gpu = GpuInfo.of(runtime.gpu._asdict()) if runtime.gpu else None
    report.emit(Facts(software=software, machine=Machine(gpu=gpu)))
    dataclasses.replace(plan, device=runtime.device).check(spec)
    return runtime


def threads_in(variable: str) -> int:
    # OpenMP allows a list, of which the first is the outer level.
    given = os.environ.get(variable, "").partition(",")[0]
    return (int(given) if given.isdigit() else 0) or len(allowed_cpus())


def python_facts() -> Software:
    return Software.of({"python": platform.python_version(), "numpy": np.__version__})


def _refuse_overrides(precision: str, device: str) -> None:
    """Some images set variables that change the arithmetic behind the framework's back."""
    allowed = {
        ("cpu", "fp32"): {
            "ONEDNN_DEFAULT_FPMATH_MODE": "strict",
            "DNNL_DEFAULT_FPMATH_MODE": "strict",
        },
        ("gpu", "fp32"): {"NVIDIA_TF32_OVERRIDE": "0"},
        ("gpu", "tf32"): {"NVIDIA_TF32_OVERRIDE": "1"},
    }
    for name, value in allowed.get((device, precision), {}).items():
        if (os.environ.get(name) or value).lower() != value:
            raise UsageError(
                f"{name}={os.environ[name]} would change the arithmetic of {precision}. "
                f"Add `--env {name}={value}`, or ask for the precision that you mean."
            )
