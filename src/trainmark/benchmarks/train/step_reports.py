"""Each host's own account of its steps, for a front end that prints a line for some of them."""

from trainmark.benchmarks.train.job import Job
from trainmark.benchmarks.train.steps import merge_ranks
from trainmark.core.events import Reporter
from trainmark.timing.loop import Seen
from trainmark.training.position import Position


class StepReports:
    def __init__(self, job: Job, position: Position, report: Reporter) -> None:
        self._job, self._position, self._report = job, position, report
        self._resumed_at = self._reported = position.step

    def __call__(self, ranks: list[Seen], laps: list[float], seconds: float) -> None:
        spec, communicator = self._job.spec, self._job.communicator
        count, first = self._position.step - self._reported, self._reported - self._resumed_at
        self._reported = self._position.step
        block = {
            "first": first - (spec.warmup or 0) + 1,  # 1 is the first timed step
            "resumed_at": self._resumed_at,
            "times": laps or [seconds / count] * count,
            "seconds": seconds,
        }
        communicator.tell_controller_ranks(block | merge_ranks(ranks))
        per_host = spec.device_count if communicator.size > 1 else 1
        if communicator.rank % per_host == 0:
            self._report.emit("steps", **block | merge_ranks(ranks[communicator.rank :][:per_host]))
