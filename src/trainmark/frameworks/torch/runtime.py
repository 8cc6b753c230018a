"""PyTorch's versions, device and presets."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch

from trainmark.accelerators.cuda import Gpu
from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.frameworks.runtime import Runtime
from trainmark.frameworks.torch.hub import HubLanguageModel
from trainmark.frameworks.torch.language import LanguageTrainer
from trainmark.frameworks.torch.language_graph import GraphLanguageModel
from trainmark.frameworks.torch.network import GraphNetwork
from trainmark.frameworks.torch.trainer import TorchTrainer, cross_entropy
from trainmark.frameworks.torch.user_language import UserLanguageTrainer
from trainmark.frameworks.torch.user_models import UserModel, UserTrainer
from trainmark.models import Graph
from trainmark.models.hub import HubModel
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig


class TorchRuntime(Runtime):
    def __init__(self, spec: Spec, plan: Plan, communicator: Communicator) -> None:
        super().__init__(spec, plan, communicator)
        torch.manual_seed(spec.seed)  # a user's module draws its own weights

    def versions(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "framework_version": str(torch.__version__),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "cudnn": None,
            "nccl": None,
        }
        if self.gpu:
            found["cudnn"] = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
            if torch.distributed.is_available() and torch.distributed.is_nccl_available():
                found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        return found

    def sees_gpu(self) -> bool:
        return torch.cuda.is_available()

    def describe_gpu(self) -> Gpu:
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return Gpu(card.name, f"GPU-{card.uuid}", card.total_memory, card.major)

    def threads(self) -> int:
        return torch.get_num_threads()

    def choose_layout(self, spec: TrainSpec) -> str:
        if spec.layout != "auto":
            return spec.layout
        return "channels_last" if spec.preset == "tuned" else "channels_first"

    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        # Not on a CPU, where MobileNetV2 compiles for a minute and then runs at 0.82x.
        by_default = spec.preset == "tuned" and self.gpu is not None
        if not (by_default if spec.compile is None else spec.compile):
            return False
        missing = self._missing_for_compiling(has_blocks or not spec.shards)
        if missing and spec.compile:
            raise UsageError(f"--compile cannot work here: {missing}.")
        if missing:
            report.note(f"torch.compile is off: {missing}.")
        return not missing

    def precisions(self) -> list[str]:
        has_fp8 = self.gpu and torch.cuda.get_device_capability() >= (8, 9)
        return [each for each in super().precisions() if has_fp8 or each != "fp8"]

    def trainer(self, config: TrainConfig, model: Graph | HubModel | UserModel) -> TorchTrainer:
        if isinstance(model, HubModel):
            return LanguageTrainer(config, self.communicator, HubLanguageModel(model, config))
        if isinstance(model, UserModel):
            kind = UserLanguageTrainer if model.tokens else UserTrainer
            return kind(config, self.communicator, model)
        if model.has_language_head:
            return LanguageTrainer(config, self.communicator, GraphLanguageModel(model, config))
        loss = cross_entropy if config.loss == "cross_entropy" else lambda logits, _: logits.mean()
        return TorchTrainer(config, self.communicator, GraphNetwork(model, config), loss)

    def _missing_for_compiling(self, is_in_one_piece: bool) -> str | None:
        if not is_in_one_piece:
            return "FSDP compiles a model's repeated blocks, and this model has none"
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return "TORCHDYNAMO_DISABLE is set"
        return missing_tools(self.gpu)


def missing_tools(gpu: Gpu | None) -> str | None:
    """What compiling lacks here, whether for torch.compile or for Triton alone."""
    variable, names = ("CC", ["gcc", "clang"]) if gpu else ("CXX", ["g++", "clang++"])
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else names)):
        return f"there is no compiler ({os.environ.get(variable) or ' or '.join(names)})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files are missing"
    if gpu and (gpu.compute_capability < 7 or not importlib.util.find_spec("triton")):
        return "Triton is missing, or too new for this GPU"
    return None
