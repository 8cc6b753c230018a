"""JAX's versions, device and presets."""

from typing import Any

import jax
import jaxlib.version

from trainmark.core.reporter import Reporter
from trainmark.frameworks.jax.data_parallel import DataParallelTrainer
from trainmark.frameworks.jax.trainer import JaxTrainer
from trainmark.frameworks.runtime import Runtime
from trainmark.models import Graph
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig


class JaxRuntime(Runtime):
    def __init__(self, spec: Spec, plan: Plan, communicator: Communicator) -> None:
        super().__init__(spec, plan, communicator)
        if self.device_count > 1:
            jax.config.update("jax_num_cpu_devices", self.device_count)  # type: ignore[no-untyped-call]

    def versions(self) -> dict[str, Any]:
        backend = jax.devices()[0].client.platform_version
        return {
            "framework_version": jax.__version__,
            "jaxlib": jaxlib.version.__version__,
            "xla_backend": backend,
        }

    def sees_gpu(self) -> bool:
        return jax.default_backend() == "gpu"

    def choose_layout(self, spec: TrainSpec) -> str:
        return self.only_layout(spec, "channels_last")

    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        return spec.compile is not False

    def trainer(self, config: TrainConfig, graph: Graph) -> JaxTrainer:
        return (DataParallelTrainer if self.device_count > 1 else JaxTrainer)(config, graph)
