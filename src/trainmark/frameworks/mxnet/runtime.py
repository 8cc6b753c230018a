"""MXNet's versions, device and presets."""

import os
import platform
from typing import Any

import mxnet as mx

from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.frameworks.mxnet.kvstore import KVStoreTrainer
from trainmark.frameworks.mxnet.trainer import MXNetTrainer
from trainmark.frameworks.runtime import Runtime
from trainmark.frameworks.support import require_layers
from trainmark.models import Graph
from trainmark.spec.train import TrainSpec
from trainmark.training.config import TrainConfig


class MXNetRuntime(Runtime):
    def versions(self) -> dict[str, Any]:
        return {"framework_version": mx.__version__}

    def sees_gpu(self) -> bool:
        return bool(mx.context.num_gpus())

    def threads(self) -> int:
        # Unless told, it takes every x86 core for two threads of one, and uses half.
        halves = not os.environ.get("OMP_NUM_THREADS") and platform.machine() == "x86_64"
        return max(1, super().threads() // (2 if halves else 1))

    def choose_layout(self, spec: TrainSpec) -> str:
        return self.only_layout(spec, "channels_first")

    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        if spec.compile is False:
            raise UsageError("MXNet is always measured hybridized. Drop --no-compile.")
        return True

    def trainer(self, config: TrainConfig, graph: Graph) -> MXNetTrainer:
        require_layers("mxnet", graph, config.spec.model)
        return (KVStoreTrainer if self.device_count > 1 else MXNetTrainer)(config, graph)
