"""Resuming from a checkpoint, and the hooks that save them."""

import dataclasses
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import CanSave, Reporter
from trainmark.timing.communicator import Communicator
from trainmark.training.position import Periodic, Position
from trainmark.training.trainer import State, Trainer
from trainmark.training.update import LOSS_SCALE

if TYPE_CHECKING:
    from trainmark.training.checkpoints import CheckpointFolder


def resume(
    folder: "CheckpointFolder", trainer: Trainer, communicator: Communicator, report: Reporter
) -> Position | None:
    """None if the weights are only borrowed, and the folder must be left as it is."""
    if communicator.rank == 0:
        folder.claim()
    if not (newest := folder.share_newest(communicator)):
        return Position()
    header, state = newest
    if header.optimizer != folder.ours.optimizer and trainer.spec.forward_only:
        trainer.load_state(state)
        report.note(f"Ran on the weights of step {header.step:,}.")
        return None
    if header.optimizer != folder.ours.optimizer:
        raise UsageError(f"{folder.path} holds the state of the optimizer {header.optimizer}.")
    if trainer.spec.loss_scale is not None:
        state.pop(LOSS_SCALE, None)
    trainer.load_state(state)
    report.note(f"Resumed from step {header.step:,}.")
    if (header.seed, header.batch_size) != (folder.ours.seed, folder.ours.batch_size):
        report.note("The seed or batch size has changed, so the data goes on in another order.")
    return Position(header.step, header.examples, header.seconds)


class StopOnSignal:
    """Within it, SIGTERM ends the loop after its block. The agent sends one for Ctrl-C."""

    def __init__(self, report: Reporter) -> None:
        self._report, self._asked = report, False

    def __enter__(self) -> "StopOnSignal":
        self._before = signal.signal(signal.SIGTERM, self._ask)
        signal.siginterrupt(signal.SIGTERM, False)  # frameworks' system calls go on
        self._report.emit(CanSave(os.getpid()))
        return self

    def __exit__(self, *_: object) -> None:
        if not self._asked:  # or a second one, from a scheduler, could cut off our last events
            signal.signal(signal.SIGTERM, self._before)

    def _ask(self, *_: object) -> None:
        self._asked = True

    def steps_until_due(self) -> None:
        return None

    def is_due(self) -> bool:
        return self._asked

    def run(self) -> str:
        return "interrupted"


class Saver(Periodic):
    def __init__(
        self,
        folder: "CheckpointFolder",
        trainer: Trainer,
        communicator: Communicator,
        position: Position,
        period: float | None,
    ) -> None:
        super().__init__(position, period)
        self._folder, self._trainer, self._spec = folder, trainer, trainer.spec
        self._writes_files = communicator.rank == 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_time = pauses.clock()
        self._stalls: list[float] = []
        self._writes: list[float] = []

    def is_due(self) -> bool:
        seconds = self._spec.checkpoint_seconds or float("inf")
        return super().is_due() or pauses.clock() - self._saved_time >= seconds

    def run(self) -> None:
        start, at = pauses.clock(), self.position
        self._finish_writing()  # so at most one copy of the state waits in memory
        header = dataclasses.replace(
            self._folder.ours, step=at.step, examples=at.examples, seconds=at.seconds
        )

        def write(state: State) -> None:
            began = pauses.clock()
            self._folder.save(header, state, self._spec.checkpoint_keep)
            self._writes.append(pauses.clock() - began)

        state = self._trainer.state()  # which every rank has a part in
        if self._writes_files:
            self._writing = self._writer.submit(write, state)
        if self._spec.checkpoint_mode == "blocking":
            self._finish_writing()
        self.mark_done()
        self._saved_time = pauses.clock()
        self._stalls.append(self._saved_time - start)

    def finish(self, report: Reporter, save: bool) -> None:
        if save and self.done_at != self.position.step:
            report.progress("Saving a checkpoint")
            self.run()
        self._finish_writing()
        report.metric("checkpoints", len(self._stalls), "files")
        for name, times in (("stall", self._stalls), ("write", self._writes)):
            mean = sum(times) / len(times) if times else None
            report.metric(f"checkpoint_{name}_time", mean, "s", "lower")

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()
