"""Endless batches on the device."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.train.job import Job
from trainmark.data import Batch
from trainmark.timing.clocks import Clock
from trainmark.training.trainer import Trainer

# With fixed labels the model would learn its one batch, and then train on vanishing gradients.
LABEL_SETS = 16


class Placed(NamedTuple):
    inputs: Any
    labels: Any
    host_labels: NDArray[np.int64] | None = None


def synthetic_feed(job: Job, start: int = 0) -> Iterator[Placed]:
    """One batch of noise that stays on the device, under labels that change at each step."""
    if job.example_batch:
        return itertools.repeat(Placed(*job.example_batch))
    (size, channels, classes, _), trainer, count = job.examples, job.trainer, job.own_batch

    def draw(stream: int, words: int) -> NDArray[np.uint64]:
        """This process's rows of the whole job's batch, which is the same at any rank count."""
        bits = np.random.PCG64([job.spec.seed, 2**31, stream])
        bits.advance(job.team.rank * count * words)
        return bits.random_raw((count, words))

    def below_classes(stream: int) -> NDArray[np.int64]:
        drawn = (draw(stream, 1 if channels else size) % np.uint64(classes)).astype(np.int64)
        return drawn[:, 0].copy() if channels else drawn

    if channels:
        pixels = size * size * channels
        noise = draw(LABEL_SETS, -(-pixels // 8)).view(np.uint8)[:, :pixels]
        inputs = trainer.place_inputs(
            np.ascontiguousarray(noise).reshape(count, size, size, channels)
        )
    else:
        inputs = trainer.place_inputs(below_classes(LABEL_SETS))
    label_sets = map(below_classes, range(LABEL_SETS))
    batches = [Placed(inputs, trainer.place_labels(labels), labels) for labels in label_sets]
    return itertools.islice(itertools.cycle(batches), start % LABEL_SETS, None)


def real_feed(trainer: Trainer, batches: Iterator[Batch], waits: Clock) -> Iterator[Placed]:
    """Every other lap of `waits` is a time for which the device had no input."""
    while True:
        waits.mark()
        images, labels = next(batches)
        waits.mark()
        yield Placed(trainer.place_inputs(images), trainer.place_labels(labels), labels)
