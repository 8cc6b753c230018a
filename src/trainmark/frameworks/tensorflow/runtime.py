"""TensorFlow's versions, device and presets."""

import dataclasses
from typing import Any

import tensorflow as tf

from trainmark.core.events import Reporter
from trainmark.core.specs.base import Spec
from trainmark.core.specs.train import TrainSpec
from trainmark.frameworks.runtime import Runtime
from trainmark.frameworks.tensorflow.trainer import TensorFlowTrainer
from trainmark.models import Graph


class TensorFlowRuntime(Runtime):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.threads:  # or operators would run side by side, on more threads than that
            tf.config.threading.set_inter_op_parallelism_threads(spec.threads)
        # By default it would take all the memory of every GPU.
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:1], "GPU")

    def versions(self) -> dict[str, Any]:
        built = tf.sysconfig.get_build_info()
        return {
            "framework_version": tf.__version__,
            "cuda": built.get("cuda_version"),
            "cudnn": built.get("cudnn_version"),
        }

    def sees_gpu(self) -> bool:
        return bool(tf.config.list_physical_devices("GPU"))

    def resolve(self, spec: TrainSpec, report: Reporter) -> TrainSpec:
        spec = self.only_layout(spec, "channels_last")
        # On a CPU, XLA gives up oneDNN's convolutions and is slower.
        pays = spec.preset == "tuned" and self.gpu is not None
        return dataclasses.replace(spec, compile=pays if spec.compile is None else spec.compile)

    def trainer(self, spec: TrainSpec, graph: Graph) -> TensorFlowTrainer:
        return TensorFlowTrainer(spec, graph)
