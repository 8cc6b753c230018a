"""What the strategies for several ranks share."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator
from trainmark.frameworks.torch.strategy import Strategy
from trainmark.timing.clocks import Clock
from trainmark.training.config import TrainConfig


class DistributedStrategy(Strategy):
    def __init__(self, config: TrainConfig, communicator: TorchCommunicator, waits: Clock) -> None:
        super().__init__(config)
        self.communicator, self.waits = communicator, waits
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        # On the step's own stream, a collective would hold up the kernels queued after it.
        self._stream = torch.cuda.Stream() if communicator.device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def in_background(self, work: Callable[[], None]) -> None:
        """Start on what has been computed so far, beside the next step."""
        stream = self._stream
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())

        def run() -> None:
            if stream is not None:
                torch.cuda.set_stream(stream)
            work()

        self._pending = self._thread.submit(run)

    def wait_for_background(self) -> None:
        """What follows sees the background's results."""
        if self._pending:
            self._pending.result()
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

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
            dist.broadcast(on_host, 0, self.communicator.control)
            self.variables[name].copy_(on_host)
        yield
