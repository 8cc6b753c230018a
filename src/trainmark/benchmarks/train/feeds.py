"""Endless batches on the device."""

import itertools
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.train.job import Job
from trainmark.data import Batch
from trainmark.spec.tf_cnn import TfCnnSpec
from trainmark.timing.clocks import Clock
from trainmark.training.tf_cnn import ordered_batches
from trainmark.training.trainer import Trainer

# With fixed labels the model would learn its one batch, and then train on vanishing gradients.
LABEL_SETS = 16


class Placed(NamedTuple):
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
        bits.advance(job.communicator.rank * count * words)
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


def synthetic_feed(job: Job, start: int = 0) -> Iterator[Placed]:
    """One batch of noise that stays on the device, under labels that change at each step."""
    if job.example_batch:
        return itertools.repeat(Placed(*job.example_batch))
    trainer, batches = job.trainer, synthetic_batches(job, job.own_batch)
    distinct = {id(images): images for images, _ in batches}
    inputs = {key: trainer.place_inputs(images) for key, images in distinct.items()}
    placed = [Placed(inputs[id(x)], trainer.place_labels(labels), labels) for x, labels in batches]
    return itertools.islice(itertools.cycle(placed), start % len(placed), None)


def real_feed(trainer: Trainer, batches: Iterator[Batch], waits: Clock) -> Iterator[Placed]:
    """`input_times` reads what this marks on `waits`."""
    while True:
        waits.mark()
        images, labels = next(batches)
        waits.mark()
        on_device = Placed(trainer.place_inputs(images), trainer.place_labels(labels), labels)
        waits.mark()
        yield on_device


class InputTimes(NamedTuple):
    wait: float
    copy: float


def input_times(waits: Clock) -> InputTimes | None:
    """Totals since the last call. Each batch has three intervals: its wait, its copy, the rest."""
    intervals = waits.laps()
    return InputTimes(wait=sum(intervals[::3]), copy=sum(intervals[1::3])) if intervals else None


class LoaderClock:
    """The CPU time of the loader threads that are running now."""

    def __init__(self) -> None:
        threads = [each for each in threading.enumerate() if each.name == "trainmark-data"]
        is_known = sys.platform == "linux"
        self._clocks = [time.pthread_getcpuclockid(t.ident or 0) for t in threads if is_known]
        self._total = sum(map(time.clock_gettime, self._clocks))

    def lap(self) -> float | None:
        """Seconds since the last lap; None without such threads."""
        before, self._total = self._total, sum(map(time.clock_gettime, self._clocks))
        return self._total - before if self._clocks else None
