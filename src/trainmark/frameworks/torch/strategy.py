"""How a rank's gradients become new weights. This one is for a rank that works alone."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainmark.core.errors import UsageError
from trainmark.frameworks.torch.optimizer import Optimizer
from trainmark.timing.clocks import Clock, NoClock
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import Arrays, Updater
from trainmark.training.trainer import State


class Strategy:
    splits_weights = False  # whether a rank holds only a slice of each
    holds_optimizer_state = True

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.spec = config, config.spec
        self.waits: Clock = NoClock()  # every other interval is a wait for communication

    def shard(self, part: nn.Module, styles: dict[str, str]) -> None:
        """Split a block over the ranks, before `wrap` gets the module that holds it."""

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module to call for training."""
        return module

    def own_part(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a weight or a gradient."""
        return tensor

    def arrays(self, local: Arrays) -> Arrays:
        return local

    def gradient_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients.values())

    def attach(
        self, parameters: Mapping[str, Tensor], variables: dict[str, Tensor], updater: Updater
    ) -> None:
        self.parameters, self.variables, self.updater = parameters, variables, updater
        self.weights = {name: parameters[name] for name in updater.decay}
        self.statistics = [key for key in variables if key not in parameters and "/" not in key]
        updater.gradient_norm = self.gradient_norm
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

    def update(self, lr: float) -> None:
        self.optimizer.step(self.take_gradients(), lr)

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


def choose_strategy(config: TrainConfig, communicator: Any, waits: Clock) -> Strategy:
    """Imports only the one in use, since torch.distributed is slow to load and may be absent."""
    spec, plan = config.spec, config.plan
    is_hybrid = spec.strategy == "hybrid_sharded"
    devices = plan.devices * plan.local_size if is_hybrid else plan.worker_count
    if devices % spec.tensor_parallel:
        raise UsageError(
            f"--tensor-parallel {spec.tensor_parallel} must divide the number of devices"
            f"{' on a host' if is_hybrid else ''}, which is {devices}. Set --devices."
        )
    if not (plan.is_distributed(spec) and spec.trains) or spec.strategy == "independent":
        return Strategy(config)
    if spec.shapes_reduction or spec.late_gradients:
        from trainmark.frameworks.torch.distributed.ddp import ExplicitAllReduce

        return ExplicitAllReduce(config, communicator, waits)
    if spec.has_servers:
        from trainmark.frameworks.torch.distributed.parameter_server import ParameterServer

        return ParameterServer(config, communicator, waits)
    if spec.splits_weights:
        from trainmark.frameworks.torch.distributed.fsdp import FSDP

        return FSDP(config, communicator, waits)
    from trainmark.frameworks.torch.distributed.ddp import DDP

    return DDP(config, communicator, waits)
