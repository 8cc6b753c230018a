"""The parts of training that serve only tf_cnn_benchmarks' arithmetic and test data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.timing.communicator import Communicator
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Arrays, Updater, Variables


class TfCnnUpdater(Updater):
    """Adds --gradient-scale and --clip-decay."""

    def __init__(self, xp: Arrays, config: TrainConfig, is_norm: Mapping[str, bool]) -> None:
        super().__init__(xp, config, is_norm)
        spec = config.spec
        self.loss_factor = spec.gradient_scale / spec.accumulate
        self._scaled_decay = spec.weight_decay * spec.gradient_scale
        decay = 0.0 if spec.clip_decay else self._scaled_decay
        self.decay = {name: 0.0 if norm else decay for name, norm in is_norm.items()}

    def clip(self, variables: Variables, gradients: Variables) -> Variables:
        xp, decay = self.xp, self._scaled_decay
        if self.spec.clip_decay:
            gradients = {
                name: g if self.is_norm[name] else g + decay * xp.cast(variables[name], xp.float32)
                for name, g in gradients.items()
            }
        return super().clip(variables, gradients)


def ordered_batches(
    examples: list[Any], batch_size: int, communicator: Communicator
) -> list[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
    """This rank's batches of [images, labels], read in order until they repeat."""
    images, labels = np.array(examples[0], np.uint8), np.array(examples[1], np.int64)
    period = math.lcm(len(labels), batch_size * communicator.size)
    rows = np.arange(period).reshape(-1, communicator.size, batch_size) % len(labels)
    return [(images[own], labels[own]) for own in rows[:, communicator.rank]]
