"""The step for the tf_cnn_benchmarks front end, which prints a line for single steps."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from trainmark.benchmarks.resolve import RunLength
from trainmark.benchmarks.train.steps import Steps
from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.spec.tf_cnn import StepReport, TfCnnSpec
from trainmark.timing.loop import Check, Workload, merge_checks
from trainmark.training.state import TrainState


def remaining_length(spec: TfCnnSpec, length: RunLength, train_state: TrainState) -> RunLength:
    """The original counts a checkpoint's steps toward --num_batches."""
    if not (length.steps and spec.steps_include_resumed):
        return length
    if train_state.step >= length.steps:
        raise UsageError(
            f"The checkpoint is at step {train_state.step}, so none of {length.steps} is left."
        )
    return dataclasses.replace(length, steps=length.steps - train_state.step)


@dataclass(kw_only=True)
class StepDetails(Check):
    step_correct: list[list[int]] | None = None
    penalties: dict[str, float | None] = field(default_factory=dict)

    REDUCTIONS: ClassVar[dict[str, Any]] = Check.REDUCTIONS | {"step_correct": np.sum}


class ReportedSteps(Steps):
    """Each host reports its own steps, with the L2 term of every `period`-th."""

    def __init__(self, *arguments: Any, period: int, length: RunLength, report: Reporter) -> None:
        super().__init__(*arguments)
        self._period, self._length, self._report = period, length, report
        self._resumed_at = self._reported = self._position.step
        self._last_untimed = self._resumed_at + (length.warmup or 0)
        self._squares: dict[int, Any] = {}

    def workload(self) -> Workload:
        return dataclasses.replace(super().workload(), observe=self._report_block)

    def train(self) -> None:
        timed = self._position.step - self._last_untimed + 1
        is_shown = timed % self._period == 0 or timed in (1, self._length.steps)
        if self._spec.weight_decay and timed > 0 and is_shown:
            self._squares[timed] = self._trainer.squared_weights()
        super().train()

    def check(self) -> Check:
        correct, half = self._take_correct(), self._spec.weight_decay / 2
        details = StepDetails(step_correct=correct or None)
        for step, squares in self._squares.items():
            details.penalties[str(step)] = half * self._trainer.read([squares]).item()
        self._squares = {}
        return self._fill_in(details, correct)

    def _report_block(self, ranks: list[StepDetails], times: list[float], seconds: float) -> None:
        count, first = self._position.step - self._reported, self._reported - self._last_untimed + 1
        self._reported = self._position.step

        def report_of(details: StepDetails) -> StepReport:
            return StepReport(
                first=first,
                resumed_at=self._resumed_at,
                times=times or [seconds / count] * count,
                seconds=seconds,
                losses=details.losses,
                step_hits=details.step_correct,
                penalties=details.penalties,
            )

        communicator = self._job.communicator
        communicator.send_to_controllers(report_of(merge_checks(ranks)))
        per_host = self._job.config.device_count if communicator.size > 1 else 1
        if communicator.rank % per_host == 0:
            self._report.emit(report_of(merge_checks(ranks[communicator.rank :][:per_host])))
