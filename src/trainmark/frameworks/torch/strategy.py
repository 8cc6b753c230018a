"""How a rank's gradients become new weights. This one is for a rank that works alone."""

import contextlib
import pkgutil
from typing import Any

from torch import Tensor, nn

from trainmark.frameworks.torch.optimizer import Optimizer
from trainmark.spec.train import TrainSpec
from trainmark.timing.clocks import Clock, NoClock
from trainmark.timing.communicator import Communicator
from trainmark.training.rules import Arrays
from trainmark.training.trainer import State
from trainmark.training.update import Updater

_DISTRIBUTED = {
    "allreduce": "replicated:Overlapped",
    "sharded": "sharded:Sharded",
    "parameter_server": "served:Served",
    "replicated_server": "served:Served",
}


class Strategy:
    splits_weights = False  # whether a rank holds only a slice of each
    holds_slots = True

    def __init__(self, spec: TrainSpec) -> None:
        self.spec = spec
        self.waits: Clock = NoClock()  # every other lap is a wait for communication

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module to call for training."""
        return module

    def own_part(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a weight or a gradient."""
        return tensor

    def arrays(self, local: Arrays) -> Arrays:
        return local

    def attach(self, module: nn.Module, variables: dict[str, Tensor], updater: Updater) -> None:
        self.variables, self.updater = variables, updater
        self.weights = {name: module.get_parameter(name) for name in updater.decay}
        self.statistics = [name for name, _ in module.named_buffers() if name in variables]
        self.begin()

    def begin(self) -> None:
        self.optimizer = Optimizer(self.updater, self.variables)

    def accumulating(self) -> contextlib.AbstractContextManager[Any]:
        """Around a batch that is not its step's last."""
        return contextlib.nullcontext()

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {}
        for name, weight in self.weights.items():
            if weight.grad is not None:
                gradients[name], weight.grad = self.own_part(weight.grad), None
        return gradients

    def update(self, rate: float) -> None:
        self.optimizer.step(self.take_gradients(), rate)

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def gather(self, key: str) -> Tensor:
        """The whole of a variable."""
        return self.variables[key]

    def scatter(self, key: str, value: Tensor) -> Tensor:
        """This rank's part of a variable's whole value."""
        return value

    def extra_state(self) -> State:
        """What a checkpoint needs besides, or in place of, this rank's variables."""
        return {}

    def load(self, state: State) -> None:
        pass

    def finish(self) -> None:
        pass


def choose_strategy(spec: TrainSpec, communicator: Communicator, waits: Clock) -> Strategy:
    if not (spec.is_distributed and spec.trains) or spec.strategy == "independent":
        return Strategy(spec)
    reduces = spec.shapes_reduction or spec.late_gradients
    name = "replicated:Reduced" if reduces else _DISTRIBUTED[spec.strategy]
    chosen: Strategy = pkgutil.resolve_name(f"{__package__}.distributed.{name}")(
        spec, communicator, waits
    )
    return chosen
