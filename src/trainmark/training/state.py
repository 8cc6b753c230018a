"""How far training has come, resuming it from a checkpoint, and the hooks that save one."""

import dataclasses
import math
import os
import signal
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import CanSave
from trainmark.core.reporter import Reporter
from trainmark.spec.notation import whole_steps
from trainmark.timing.communicator import Communicator
from trainmark.training.optimizers import LOSS_SCALE
from trainmark.training.trainer import State, Trainer

if TYPE_CHECKING:
    from trainmark.training.checkpoints import CheckpointFolder


@dataclass
class TrainState:
    """Counts that go on across a resume."""

    step: int = 0
    examples: int = 0
    earlier_seconds: float = 0.0
    began: float = field(default_factory=pauses.clock)

    @property
    def seconds(self) -> float:
        """Wall time spent training, with compilation, evaluation and checkpoints."""
        return self.earlier_seconds + pauses.clock() - self.began


class Periodic:
    """Falls due at each multiple of a period in steps, or at listed steps, from the very first."""

    def __init__(
        self, train_state: TrainState, period: float | None, at: Sequence[int] = ()
    ) -> None:
        self.train_state, self._period, self._at = train_state, period, at
        self.mark_done()

    def mark_done(self) -> None:
        self.done_at = self.train_state.step
        self._due = min((step for step in self._at if step > self.done_at), default=None)
        if self._period:
            passed = math.floor(round(self.done_at / self._period, 6))
            self._due = max(whole_steps((passed + 1) * self._period), self.done_at + 1)

    def steps_until_due(self) -> int | None:
        return None if self._due is None else self._due - self.train_state.step

    def is_due(self) -> bool:
        return self._due is not None and self.train_state.step >= self._due


def resume(
    folder: "CheckpointFolder", trainer: Trainer, communicator: Communicator, report: Reporter
) -> TrainState | None:
    """None if the weights are only borrowed, and the folder must be left as it is."""
    if communicator.rank == 0:
        folder.claim()
    if trainer.saves_shards:
        folder.require_shared(communicator)
    if not (newest := folder.share_newest(communicator, joins=not trainer.saves_shards)):
        return TrainState()
    header, state = newest
    if header.optimizer != folder.ours.optimizer and trainer.spec.forward_only:
        trainer.load_state(state)
        report.note(f"Loaded the weights of step {header.step:,}.")
        return None
    if header.optimizer != folder.ours.optimizer:
        raise UsageError(f"{folder.path} was saved with another optimizer: {header.optimizer}.")
    if trainer.spec.loss_scale is not None:
        state.pop(LOSS_SCALE, None)
    trainer.load_state(state)
    if header.shards and trainer.saves_shards:
        trainer.load_shards(folder.shards_of(header.step))
    report.note(f"Resumed from step {header.step:,}.")
    if (header.seed, header.batch_size) != (folder.ours.seed, folder.ours.batch_size):
        report.note("The seed or batch size has changed, so the data order is different.")
    return TrainState(header.step, header.examples, header.seconds)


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


class CheckpointHook(Periodic):
    def __init__(
        self,
        folder: "CheckpointFolder",
        trainer: Trainer,
        communicator: Communicator,
        train_state: TrainState,
        period: float | None,
    ) -> None:
        super().__init__(train_state, period)
        self._folder, self._trainer, self._spec = folder, trainer, trainer.spec
        self._communicator = communicator
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_time = pauses.clock()
        self._stalls: list[float] = []
        self._writes: list[float] = []

    def is_due(self) -> bool:
        seconds = self._spec.checkpoint_seconds or float("inf")
        return super().is_due() or pauses.clock() - self._saved_time >= seconds

    def run(self) -> None:
        start, at = pauses.clock(), self.train_state
        self._finish_writing()  # so at most one copy of the state waits in memory
        header = dataclasses.replace(
            self._folder.ours, step=at.step, examples=at.examples, seconds=at.seconds
        )
        rank, shard = self._communicator.rank, None
        if self._trainer.saves_shards:
            shard, ranks = self._trainer.shard_writer(), self._communicator.size
            header = dataclasses.replace(header, shards=ranks, format_version=2)

        def write(state: State) -> None:
            began = pauses.clock()
            if shard:
                self._folder.save_shard(header.step, rank, shard)
            if rank == 0:
                self._folder.save(header, state, self._spec.checkpoint_keep)
            self._writes.append(pauses.clock() - began)

        self._writing = self._writer.submit(write, self._trainer.state())  # every rank has a part
        if self._spec.checkpoint_mode == "blocking":
            self._finish_writing()
        self.mark_done()
        self._saved_time = pauses.clock()
        self._stalls.append(self._saved_time - start)

    def finish(self, report: Reporter, save: bool) -> None:
        if save and self.done_at != self.train_state.step:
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
