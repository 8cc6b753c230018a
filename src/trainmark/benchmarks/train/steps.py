"""Batches on the device, the training or inference step, and the check of its work."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.train.job import Job
from trainmark.data import Batch
from trainmark.spec.tf_cnn import TfCnnSpec
from trainmark.timing.clocks import Clock
from trainmark.timing.loop import Check, Workload
from trainmark.training.optimizers import LOSS_SCALE, SKIPPED_STEPS
from trainmark.training.schedule import Schedule
from trainmark.training.state import TrainState
from trainmark.training.tf_cnn import ordered_batches
from trainmark.training.trainer import Trainer

# With fixed labels the model would learn its one batch, and then train on vanishing gradients.
LABEL_SETS = 16


class DeviceBatch(NamedTuple):
    inputs: Any
    labels: Any
    host_labels: NDArray[np.int64] | None = None


def synthetic_batches(job: Job, count: int) -> list[Batch]:
    """This process's rows of the whole job's batches, which are the same at any rank count."""
    size, channels, classes, _ = job.examples
    if isinstance(job.spec, TfCnnSpec) and job.spec.examples:
        return [
            Batch(*each) for each in ordered_batches(job.spec.examples, count, job.communicator)
        ]

    def draw(stream: int, words: int) -> NDArray[np.uint64]:
        bits = np.random.PCG64([job.spec.seed, 2**31, stream])
        bits.advance(job.data_rank * count * words)
        return bits.random_raw((count, words))

    def below_classes(stream: int) -> NDArray[Any]:
        drawn = (draw(stream, 1 if channels else size) % np.uint64(classes)).astype(np.int64)
        return drawn[:, 0].copy() if channels else drawn

    if channels:
        pixels = size * size * channels
        noise = draw(LABEL_SETS, -(-pixels // 8)).view(np.uint8)[:, :pixels]
        inputs = np.ascontiguousarray(noise).reshape(count, size, size, channels)
    else:
        inputs = below_classes(LABEL_SETS)
    return [Batch(inputs, below_classes(stream)) for stream in range(LABEL_SETS)]


def synthetic_batches_on_device(job: Job, start: int = 0) -> Iterator[DeviceBatch]:
    """One batch of noise that stays on the device, under labels that change at each step."""
    if job.example_batch:
        return itertools.repeat(DeviceBatch(*job.example_batch))
    trainer, batches = job.trainer, synthetic_batches(job, job.own_batch)
    distinct = {id(images): images for images, _ in batches}
    inputs = {key: trainer.place_inputs(images) for key, images in distinct.items()}
    on_device = [
        DeviceBatch(inputs[id(x)], trainer.place_labels(labels), labels) for x, labels in batches
    ]
    return itertools.islice(itertools.cycle(on_device), start % len(on_device), None)


def real_batches_on_device(
    trainer: Trainer, batches: Iterator[Batch], waits: Clock
) -> Iterator[DeviceBatch]:
    """`input_times` reads what this marks on `waits`."""
    while True:
        waits.mark()
        inputs, labels = next(batches)
        waits.mark()
        on_device = DeviceBatch(*trainer.place_batch(inputs, labels), labels)
        waits.mark()
        yield on_device


class InputTimes(NamedTuple):
    wait: float
    copy: float


def input_times(waits: Clock) -> InputTimes | None:
    """Totals since the last call. Each batch has three intervals: its wait, its copy, the rest."""
    intervals = waits.intervals()
    return InputTimes(wait=sum(intervals[::3]), copy=sum(intervals[1::3])) if intervals else None


class LoaderClock:
    """The CPU time of the loader threads that are running now."""

    def __init__(self) -> None:
        threads = [each for each in threading.enumerate() if each.name == "trainmark-data"]
        is_known = sys.platform == "linux"
        self._clocks = [time.pthread_getcpuclockid(t.ident or 0) for t in threads if is_known]
        self._total = sum(map(time.clock_gettime, self._clocks))

    def elapsed(self) -> float | None:
        """Seconds since the last call; None without such threads."""
        before, self._total = self._total, sum(map(time.clock_gettime, self._clocks))
        return self._total - before if self._clocks else None


class Steps:
    def __init__(
        self,
        job: Job,
        batches: Iterator[DeviceBatch],
        schedule: Schedule,
        train_state: TrainState,
        waits: Clock,
    ) -> None:
        self._job, self._spec, self._trainer = job, job.spec, job.trainer
        self._batches, self._schedule, self._position, self._waits = (
            batches,
            schedule,
            train_state,
            waits,
        )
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
        spec, train_state = self._spec, self._position
        for remaining in reversed(range(spec.accumulate)):
            batch = next(self._batches)
            lr = None if remaining else self._schedule(train_state.step)
            loss, logits = self._trainer.train(batch.inputs, batch.labels, lr)
            self._losses.append(loss)
            if spec.train_accuracy:
                self._predictions.append(self._trainer.count_correct_later(logits, *batch[1:]))
            train_state.examples += self._global_batch
        train_state.step += 1

    def infer(self) -> None:
        batch = next(self._batches)
        self._output = self._trainer.forward(batch.inputs)
        if self._spec.train_accuracy:
            self._predictions.append(self._trainer.count_correct_later(self._output, *batch[1:]))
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
        check.loader_cpu = self._loader.elapsed()
        if intervals := self._trainer.communication.intervals():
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
