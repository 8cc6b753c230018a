"""TensorFlow's versions, device and presets."""

from typing import Any

import tensorflow as tf

from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.frameworks.runtime import Runtime
from trainmark.frameworks.support import require_layers
from trainmark.frameworks.tensorflow.mirrored import MirroredTrainer
from trainmark.frameworks.tensorflow.trainer import TensorFlowTrainer
from trainmark.models import Graph
from trainmark.spec.base import Spec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig


class TensorFlowRuntime(Runtime):
    def __init__(self, spec: Spec, plan: Plan, communicator: Communicator) -> None:
        super().__init__(spec, plan, communicator)
        if spec.threads:  # or operators would run side by side, on more threads than that
            tf.config.threading.set_inter_op_parallelism_threads(spec.threads)
        # By default it would take all the memory of every GPU.
        tf.config.set_visible_devices(
            tf.config.list_physical_devices("GPU")[: self.device_count], "GPU"
        )
        if self.device_count > 1:
            logical = [tf.config.LogicalDeviceConfiguration()] * self.device_count
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], logical
            )

    def versions(self) -> dict[str, Any]:
        built = tf.sysconfig.get_build_info()
        return {
            "framework_version": tf.__version__,
            "cuda": built.get("cuda_version"),
            "cudnn": built.get("cudnn_version"),
        }

    def sees_gpu(self) -> bool:
        return bool(tf.config.list_physical_devices("GPU"))

    def choose_layout(self, spec: TrainSpec) -> str:
        return self.only_layout(spec, "channels_last")

    def choose_compile(self, spec: TrainSpec, report: Reporter, has_blocks: bool = True) -> bool:
        if spec.compile and spec.has_servers:
            raise UsageError("--compile does not work with a parameter server on TensorFlow.")
        # On a CPU, XLA gives up oneDNN's convolutions and is slower.
        is_faster = spec.preset == "tuned" and self.gpu is not None and not spec.has_servers
        return is_faster if spec.compile is None else spec.compile

    def trainer(self, config: TrainConfig, graph: Graph) -> TensorFlowTrainer:
        require_layers("tensorflow", graph, config.spec.model)
        data_parallel = self.device_count > 1 or config.spec.has_servers
        return (MirroredTrainer if data_parallel else TensorFlowTrainer)(config, graph)
