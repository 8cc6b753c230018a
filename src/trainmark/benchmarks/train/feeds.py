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
    (size, channels, classes, _), trainer, batch = job.examples, job.trainer, job.spec.batch_size
    assert batch
    rng = np.random.default_rng([job.spec.seed, 2**31])
    if channels:
        inputs = trainer.place_inputs(
            rng.integers(256, size=(batch, size, size, channels), dtype=np.uint8)
        )
    else:
        inputs = trainer.place_inputs(rng.integers(classes, size=(batch, size)))
    label_sets = rng.integers(
        classes, size=(LABEL_SETS, batch) if channels else (LABEL_SETS, batch, size)
    )
    batches = [Placed(inputs, trainer.place_labels(labels), labels) for labels in label_sets]
    return itertools.islice(itertools.cycle(batches), start % LABEL_SETS, None)


def real_feed(trainer: Trainer, batches: Iterator[Batch], waits: Clock) -> Iterator[Placed]:
    """Every other lap of `waits` is a time for which the device had no input."""
    while True:
        waits.mark()
        images, labels = next(batches)
        waits.mark()
        yield Placed(trainer.place_inputs(images), trainer.place_labels(labels), labels)
