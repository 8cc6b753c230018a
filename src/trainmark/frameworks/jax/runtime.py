"""JAX's versions, device and presets."""

import dataclasses
from typing import Any

import jax

from trainmark.core.events import Reporter
from trainmark.core.specs.train import TrainSpec
from trainmark.frameworks.jax.trainer import JaxTrainer
from trainmark.frameworks.runtime import Runtime
from trainmark.models import Graph


class JaxRuntime(Runtime):
    def versions(self) -> dict[str, Any]:
        backend = jax.devices()[0].client.platform_version
        return {
            "framework_version": jax.__version__,
            "jaxlib": jax.lib.__version__,
            "xla_backend": backend,
        }

    def sees_gpu(self) -> bool:
        return jax.default_backend() == "gpu"

    def resolve(self, spec: TrainSpec, report: Reporter) -> TrainSpec:
        spec = self.only_layout(spec, "channels_last")
        return dataclasses.replace(spec, compile=spec.compile is not False)

    def trainer(self, spec: TrainSpec, graph: Graph) -> JaxTrainer:
        return JaxTrainer(spec, graph)
