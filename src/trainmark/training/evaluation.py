"""Accuracy, or a language model's loss, over exactly one pass, and the hook that evaluates."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Block, Evaluation
from trainmark.core.reporter import Reporter
from trainmark.timing.communicator import Communicator
from trainmark.timing.meter import COMPILE, MEASURE
from trainmark.training.state import Periodic, TrainState
from trainmark.training.trainer import IGNORED_LABEL, Trainer, count_correct

Batches = Callable[[], Iterator[tuple[NDArray[Any], NDArray[np.int64]]]]

_NOT_FINITE = "The model's outputs in evaluation are not finite."


class Evaluator:
    """Each rank evaluates its own `batches`, of `shape` but for the last, and `size` in all."""

    def __init__(
        self,
        trainer: Trainer,
        communicator: Communicator,
        batches: Batches,
        shape: tuple[int, ...],
        size: int | None,
        report: Reporter,
    ) -> None:
        self._trainer, self._communicator, self._report = trainer, communicator, report
        self._batches, self._shape, self._size = batches, shape, size
        self._batches_run = 0

    def evaluate(self, step: int, epoch: float | None = None, *, timed: bool = False) -> Evaluation:
        """Report one pass. If `timed`, each batch is a block for the meter."""
        report = self._report
        phase, report.phase = report.phase, "evaluation"
        totals = np.zeros(4)
        start = now = shown = pauses.clock()
        for counts in self._count_batches():
            totals += counts
            before, now = now, pauses.clock()
            if timed:
                kind = COMPILE if self._batches_run < self._trainer.compile_steps else MEASURE
                report.emit(Block(phase=kind, steps=1, work=int(counts[1]), seconds=now - before))
            self._batches_run += 1
            if now - shown > 0.5:
                shown = now
                report.progress("Evaluating", int(totals[0]), self._size)
        if not (examples := int(totals[0])):
            raise UsageError("No example of the evaluation split could be read.")
        if self._size and examples < self._size:
            report.note(f"Accuracy leaves out {self._size - examples:,} damaged example(s).")
        scores = self._scores(examples, *totals[2:].tolist())
        event = Evaluation(step=step, epoch=epoch, examples=examples, seconds=now - start, **scores)
        report.emit(event)
        report.phase = phase
        return event

    def _count_batches(self) -> Iterator[NDArray[np.float64]]:
        """Examples, work and the two sums of `_count`, over the ranks in step."""
        nothing = np.zeros((0, *self._shape[1:]), np.uint8), np.zeros(0, np.int64)
        with self._trainer.evaluating():
            for inputs, labels in itertools.chain(self._batches(), itertools.repeat(nothing)):
                if not any(self._communicator.exchange(len(labels))):
                    return
                counts = [len(labels), *self._count(inputs, labels)]
                if not np.isfinite(counts).all():
                    raise FloatingPointError(_NOT_FINITE)
                # Ranks that split layers have all counted the same batch.
                everyone = self._communicator.exchange(counts)
                yield np.sum(everyone[:: self._trainer.spec.tensor_parallel], 0, np.float64)

    def _count(self, inputs: NDArray[Any], labels: NDArray[np.int64]) -> tuple[float, ...]:
        """The work done, and correct top-1 and top-5 predictions."""
        trainer = self._trainer
        if inputs.shape != self._shape:  # another shape would compile again
            inputs = np.resize(inputs, self._shape)
        logits = trainer.read([trainer.forward(trainer.place_inputs(inputs))])[0]
        if not np.isfinite(logits := logits[: len(labels)]).all():
            raise FloatingPointError(_NOT_FINITE)
        return len(labels), *count_correct(logits, labels).tolist()

    def _scores(self, examples: int, first: float, second: float) -> dict[str, Any]:
        return {"top_1": first / examples, "top_5": second / examples}


class LanguageEvaluator(Evaluator):
    def _count(self, inputs: NDArray[Any], labels: NDArray[np.int64]) -> tuple[float, ...]:
        """The tokens read, the sum of the losses, and how many tokens have one."""
        tokens = np.zeros(self._shape, np.int64)
        targets = np.full(self._shape, IGNORED_LABEL, np.int64)
        if len(labels):
            tokens[: len(labels)], targets[: len(labels)] = inputs, labels
        return int((labels != IGNORED_LABEL).sum()), *self._trainer.summed_loss(tokens, targets)

    def _scores(self, examples: int, first: float, second: float) -> dict[str, Any]:
        if not second:
            raise UsageError("The evaluation split is too short to have a token to predict.")
        return {"loss": first / second, "tokens": int(second)}


class EvalHook(Periodic):
    """Evaluates during training, and stops it at the target."""

    def __init__(
        self,
        evaluator: Evaluator,
        train_state: TrainState,
        period: float | None,
        at: Sequence[int],
        epoch_size: int | None,
        target: float | None,
    ) -> None:
        super().__init__(train_state, period, at)
        self._evaluator, self._epoch_size, self._target = evaluator, epoch_size, target
        self._accuracies: list[float] = []
        self._seconds_to_target: float | None = None

    def run(self) -> str | None:
        at = self.train_state
        epoch = at.examples / self._epoch_size if self._epoch_size else None
        self._accuracies.append(self._evaluator.evaluate(at.step, epoch).top_1 or 0.0)
        self.mark_done()
        if self._target is None or self._accuracies[-1] < self._target:
            return None
        self._seconds_to_target = at.seconds
        return "target"

    def finish(self, report: Reporter) -> None:
        if self.done_at != self.train_state.step:
            self.run()
        if self._target is not None:
            report.metric("time_to_accuracy", self._seconds_to_target, "s", "lower")
            if self._seconds_to_target is None:
                best = max(self._accuracies)
                report.note(f"Missed the target of {self._target:.2%}: the best was {best:.2%}.")
