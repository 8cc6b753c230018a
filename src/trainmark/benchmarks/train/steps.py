"""A training or inference step for the timing loop, and the check of its work."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainmark.benchmarks.train.feeds import LoaderClock, Placed, input_times
from trainmark.benchmarks.train.job import Job
from trainmark.timing.clocks import Clock
from trainmark.timing.loop import Check, Workload
from trainmark.training.position import Position
from trainmark.training.schedule import Schedule
from trainmark.training.update import LOSS_SCALE, SKIPPED_STEPS


class Steps:
    def __init__(
        self,
        job: Job,
        feed: Iterator[Placed],
        schedule: Schedule,
        position: Position,
        waits: Clock,
    ) -> None:
        self._job, self._spec, self._trainer = job, job.spec, job.trainer
        self._feed, self._schedule, self._position, self._waits = feed, schedule, position, waits
        self._losses: list[Any] = []
        self._predictions: list[Callable[[], Any]] = []
        self._output: Any = None
        self._global_batch = job.config.global_batch
        self._skipped = self._counter(SKIPPED_STEPS)
        self._loader = LoaderClock()

    def workload(self) -> Workload:
        return Workload(
            step=self.train if self._spec.trains else self.infer,
            wait=self._trainer.wait,
            check=self.check,
            work_per_step=self._job.work_per_batch * self._spec.accumulate,
            clock=self._trainer.new_clock(),
        )

    def train(self) -> None:
        spec, position = self._spec, self._position
        for remaining in reversed(range(spec.accumulate)):
            batch = next(self._feed)
            lr = None if remaining else self._schedule(position.step)
            loss, logits = self._trainer.train(batch.inputs, batch.labels, lr)
            self._losses.append(loss)
            if spec.train_accuracy:
                self._predictions.append(self._trainer.hits_later(logits, *batch[1:]))
            position.examples += self._global_batch
        position.step += 1

    def infer(self) -> None:
        batch = next(self._feed)
        self._output = self._trainer.forward(batch.inputs)
        if self._spec.train_accuracy:
            self._predictions.append(self._trainer.hits_later(self._output, *batch[1:]))
        self._position.step += 1
        self._position.examples += self._global_batch

    def check(self) -> Check:
        return self._fill_in(Check(), self._take_correct())

    def _take_correct(self) -> list[list[int]]:
        """Each batch's correct predictions: top-1 and top-5."""
        predictions, self._predictions = self._predictions, []
        return [read().tolist() for read in predictions]

    def _fill_in(self, check: Check, correct: list[list[int]]) -> Check:
        if times := input_times(self._waits):
            check.input_wait, check.copy = times.wait, times.copy
        check.loader_cpu = self._loader.lap()
        if intervals := self._trainer.communication.laps():
            check.communication = [sum(intervals[::2])]  # the others are computation
        if correct:
            check.correct = np.sum(correct, 0).tolist()
        check.error = self._check_outputs() or self._check_losses(check)
        return check

    def _check_outputs(self) -> str | None:
        if self._output is None:
            return None
        xp = self._trainer.updater.xp
        total = self._trainer.read([xp.sum(xp.cast(self._output, xp.float32))])
        return None if np.isfinite(total).all() else "The model's outputs are not finite."

    def _check_losses(self, check: Check) -> str | None:
        if not self._losses:
            return None
        read = self._trainer.read
        losses = read(self._losses).reshape(-1, self._spec.accumulate).mean(axis=1)
        check.losses = losses.tolist()
        check.learning_rate = self._schedule(self._position.step - 1)
        if self._trainer.updater.scales_loss:
            before, self._skipped = self._skipped, self._counter(SKIPPED_STEPS)
            check.skipped = int(self._skipped - before)
            check.loss_scale = self._counter(LOSS_SCALE)
        self._losses = []
        if np.isfinite(losses).all():
            return None
        first = int(np.argmin(np.isfinite(losses)))
        step = self._position.step - len(losses) + first + 1
        return f"The loss is {losses[first]} at step {step:,}, so the speed means nothing."

    def _counter(self, key: str) -> float:
        variable = self._trainer.variables.get(key)
        return 0.0 if variable is None else float(self._trainer.read([variable]).item())
