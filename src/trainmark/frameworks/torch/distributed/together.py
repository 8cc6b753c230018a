"""What the strategies for several ranks share."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from trainmark.core.specs.train import TrainSpec
from trainmark.frameworks.torch.distributed.team import TorchTeam
from trainmark.frameworks.torch.strategy import Strategy
from trainmark.timing.clocks import Clock


class Together(Strategy):
    def __init__(self, spec: TrainSpec, team: TorchTeam, waits: Clock) -> None:
        super().__init__(spec)
        self.team, self.waits = team, waits
        on_gpu = team.device.type == "cuda"
        start = (lambda: torch.cuda.set_device(team.device)) if on_gpu else None
        self.background = ThreadPoolExecutor(1, initializer=start)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self.waits.mark()
        yield
        self.waits.mark()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Rank 0's running statistics are the model's."""
        for name in self.statistics:
            on_host = self.variables[name].cpu()
            dist.broadcast(on_host, 0, self.team.control)
            self.variables[name].copy_(on_host)
        yield
