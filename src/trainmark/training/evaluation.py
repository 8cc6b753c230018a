"""Top-1 and top-5 accuracy over exactly one pass, and the hook that scores during training."""

import time
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.timing.meter import COMPILE, MEASURE
from trainmark.training.position import Periodic, Position
from trainmark.training.trainer import Trainer

Batches = Callable[[], Generator[tuple[NDArray[np.uint8], NDArray[np.int64]], None, None]]


def count_hits(logits: NDArray[Any], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many labels are in the top 1 and the top 5. Ties and NaN count against the model."""
    own = np.take_along_axis(logits, labels[..., None], axis=-1)
    rank = logits.shape[-1] - (logits < own).sum(axis=-1)
    return np.array([(rank <= 1).sum(), (rank <= 5).sum()])


class Evaluator:
    def __init__(self, trainer: Trainer, batches: Batches, size: int, report: Reporter) -> None:
        self._trainer, self._batches, self._size, self._report = trainer, batches, size, report
        self._compiled = False

    def score(self, step: int, epoch: float | None = None, *, timed: bool = False) -> float:
        """Report one pass, and give its top-1. If `timed`, each batch is a block for the meter."""
        trainer, report, full = self._trainer, self._report, self._trainer.spec.batch_size
        assert full
        phase, report.phase = report.phase, "evaluation"
        hits, examples = np.zeros(2, np.int64), 0
        start = lap = shown = time.perf_counter()
        for images, labels in self._batches():
            count = len(labels)
            if count < full:  # another shape would compile again
                images = np.resize(images, (full, *images.shape[1:]))
            logits = trainer.read([trainer.forward(trainer.place_inputs(images))])[0, :count]
            if not np.isfinite(logits).all():
                raise FloatingPointError(
                    f"The outputs in evaluation at step {step} are not finite."
                )
            hits += count_hits(logits, labels)
            examples += count
            before, lap = lap, time.perf_counter()
            if timed:
                kind = MEASURE if self._compiled else COMPILE
                report.emit("block", phase=kind, steps=1, work=count, seconds=lap - before)
            self._compiled = True
            if lap - shown > 0.5:
                shown = lap
                report.progress("Evaluating", examples, self._size)
        if not examples:
            raise UsageError("No example of the evaluation split could be read.")
        top_1, top_5 = (hits / examples).tolist()
        scores = {"top_1": top_1, "top_5": top_5, "examples": examples, "seconds": lap - start}
        report.emit("evaluation", step=step, epoch=epoch, **scores)
        report.phase = phase
        return float(top_1)


class Scorer(Periodic):
    """Scores during training, and stops it at the target."""

    def __init__(
        self,
        evaluator: Evaluator,
        position: Position,
        period: float,
        epoch_size: int,
        target: float | None,
    ) -> None:
        super().__init__(position, period)
        self._evaluator, self._epoch_size, self._target = evaluator, epoch_size, target
        self._scores: list[float] = []
        self._seconds_to_target: float | None = None

    def run(self) -> str | None:
        at = self.position
        self._scores.append(self._evaluator.score(at.step, at.examples / self._epoch_size))
        self.mark_done()
        if self._target is None or self._scores[-1] < self._target:
            return None
        self._seconds_to_target = at.seconds
        return "target"

    def finish(self, report: Reporter) -> None:
        if self.done_at != self.position.step:
            self.run()
        if self._target is not None:
            report.metric("time_to_accuracy", self._seconds_to_target, "s", "lower")
            if self._seconds_to_target is None:
                best = max(self._scores)
                report.note(f"Missed the target of {self._target:.2%}: the best was {best:.2%}.")
