"""What a framework supplies: a training step, a forward pass, a wait, and its state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.models.graph import TokenWork
from trainmark.timing.clocks import Clock, HostClock, NoClock
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Array, Arrays, Updater
from trainmark.training.tf_cnn import TfCnnUpdater

State = dict[str, NDArray[Any]]

IGNORED_LABEL = -100  # of a token that adds nothing to the loss
# The logits in one chunk of a loss. Under MIN_TOKENS, the time would go to reading the weights.
CHUNK_ELEMENTS = {"cpu": 2**24, "gpu": 2**28}
MIN_TOKENS = 256


def count_correct(logits: NDArray[Any], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many labels are in the top 1 and the top 5. Ties and NaN count against the model."""
    own = np.take_along_axis(logits, labels[..., None], axis=-1)
    rank = logits.shape[-1] - (logits < own).sum(axis=-1)
    return np.array([(rank <= 1).sum(), (rank <= 5).sum()])


def make_updater(xp: Arrays, config: TrainConfig, is_norm: Mapping[str, bool]) -> Updater:
    is_plain = config.spec.gradient_scale == 1 and not config.spec.clip_decay
    return (Updater if is_plain else TfCnnUpdater)(xp, config, is_norm)


class Trainer(ABC):
    """One process's part in training. On a CPU a step has ended when it returns; on a GPU it is
    queued. A process with several devices takes and gives their batches joined.

    `variables` holds the framework's own arrays, named as in `training/optimizers.py`.
    """

    compile_steps = 1
    saves_shards = False  # whether each rank saves its own slices, which `state` then leaves out
    variables: dict[str, Array]
    updater: Updater
    token_work: TokenWork | None = None  # of a language model, where the trainer changes it

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.spec = config, config.spec
        self.on_gpu = config.device == "gpu"
        self.settings: dict[str, Any] = {}
        # Images reach the device as bytes, and become pixel * scale - shift there, by channel.
        self.pixel_scale = 1 / config.spec.pixel_std
        self.pixel_shift = (
            np.array(config.spec.pixel_mean or [127.5]) / config.spec.pixel_std
        ).astype(np.float32)
        self.communication: Clock = NoClock()  # every other interval is a wait for other ranks

    @abstractmethod
    def place_inputs(self, inputs: NDArray[Any]) -> Array:
        """Move uint8 images (batch, height, width, channels) or tokens to the device."""

    @abstractmethod
    def place_labels(self, labels: NDArray[np.int64]) -> Array: ...

    @abstractmethod
    def train(self, inputs: Array, labels: Array, lr: float | None) -> tuple[Array, Array]:
        """Add one batch's gradients and, given a rate, update. Returns the loss and logits."""

    @abstractmethod
    def forward(self, inputs: Array) -> Array:
        """Logits for inference."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def read(self, arrays: Sequence[Array]) -> NDArray[Any]:
        """Arrays of one shape, stacked on the host in fp32."""

    @abstractmethod
    def export(self, key: str) -> NDArray[Any]:
        """A copy of a variable in the common form: (outputs, inputs, ...) and C order."""

    @abstractmethod
    def assign(self, key: str, value: NDArray[Any]) -> None:
        """Set a variable from the common form."""

    @abstractmethod
    def layer_outputs(self, inputs: Array) -> Iterable[NDArray[Any]]:
        """Each layer's output in training mode, with channels last."""

    @abstractmethod
    def tracing(self, path: Path) -> AbstractContextManager[None]:
        """Profile what runs inside, and write the profile to `path`."""

    def count_correct_later(
        self, logits: Array, labels: Array, on_host: Any
    ) -> Callable[[], NDArray[Any]]:
        """`count_hits` of a step, to be read once its block has ended."""
        return lambda: count_correct(self.read([logits])[0], on_host)

    def place_batch(self, inputs: NDArray[Any], labels: NDArray[np.int64]) -> tuple[Array, Array]:
        return self.place_inputs(inputs), self.place_labels(labels)

    def summed_loss(self, tokens: NDArray[Any], labels: NDArray[np.int64]) -> tuple[float, int]:
        """A language model's cross-entropy in inference, and the count of labels in that sum."""
        logits, total = self.forward(self.place_inputs(tokens)), 0.0
        counted = labels != IGNORED_LABEL
        for row in np.flatnonzero(counted.any(axis=1)).tolist():  # whole logits are large
            own = self.read([logits[row]])[0][counted[row]]
            own -= own.max(axis=1, keepdims=True)
            chosen = own[np.arange(len(own)), labels[row][counted[row]]]
            total += float((np.log(np.exp(own).sum(axis=1, dtype=np.float64)) - chosen).sum())
        return total, int(counted.sum())

    def squared_weights(self) -> Array:
        """The sum of the squares of the weights that decay."""
        xp, is_norm = self.updater.xp, self.updater.is_norm
        weights = (
            xp.cast(self.variables[name], xp.float32) for name in is_norm if not is_norm[name]
        )
        return sum(map(self.sum_of_squares, weights))

    def sum_of_squares(self, weight: Array) -> Array:
        return self.updater.xp.sum(weight * weight)

    def evaluating(self) -> AbstractContextManager[Any]:
        """Inside, every device holds the one model that a checkpoint would."""
        return nullcontext()

    def finish(self) -> None:  # noqa: B027
        """Let go of any servers."""

    def new_clock(self) -> Clock:
        return NoClock() if self.on_gpu else HostClock()

    def allocate_images(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Host memory from which `place_inputs` copies fastest."""
        return np.empty(shape, np.uint8)

    def state(self) -> State:
        return {key: self.export(key) for key in self.variables}

    def shard_writer(self) -> Callable[[Path], None]:
        """If it `saves_shards`: what writes this rank's, as they are now, to a new folder."""
        raise NotImplementedError

    def load_shards(self, folder: Path) -> None:
        raise NotImplementedError

    def load_state(self, state: State) -> None:
        """Variables that `state` lacks keep their values."""
        for key in self.variables.keys() & state.keys():
            self.assign(key, state[key])
