"""A training or inference step for the timing loop, and the check of its work."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainmark.benchmarks.train.feeds import LoaderClock, Placed
from trainmark.benchmarks.train.job import Job
from trainmark.benchmarks.train.profiling import profiled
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
        self._first_timed = position.step + (job.spec.warmup or 0)
        self._squares: dict[int, Any] = {}
        self._skipped = self._counter(SKIPPED_STEPS)
        self._loader = LoaderClock()

    def workload(self) -> Workload:
        workload = Workload(
            step=self.train if self._spec.trains else self.infer,
            wait=self._trainer.wait,
            check=self.check,
            work_per_step=self._job.work_per_batch * self._spec.accumulate,
            clock=self._trainer.new_clock(),
            merge=merge_ranks,
        )
        return profiled(workload, self._job) if self._spec.profile else workload

    def train(self) -> None:
        spec, position = self._spec, self._position
        timed = position.step - self._first_timed + 1
        every = spec.report_every if spec.weight_decay and timed > 0 else None
        if every and (timed % every == 0 or timed in (1, spec.steps)):
            self._squares[timed] = self._trainer.squared_weights()
        for remaining in reversed(range(spec.accumulate)):
            batch = next(self._feed)
            rate = None if remaining else self._schedule(position.step)
            loss, logits = self._trainer.train(batch.inputs, batch.labels, rate)
            self._losses.append(loss)
            if spec.train_accuracy:
                self._predictions.append(self._trainer.hits_later(logits, *batch[1:]))
            position.examples += spec.global_batch
        position.step += 1

    def infer(self) -> None:
        batch = next(self._feed)
        self._output = self._trainer.forward(batch.inputs)
        if self._spec.train_accuracy:
            self._predictions.append(self._trainer.hits_later(self._output, *batch[1:]))
        self._position.step += 1
        self._position.examples += self._spec.global_batch

    def check(self) -> Check:
        seen: dict[str, Any] = {}
        if laps := self._waits.laps():
            seen |= {"input_wait": sum(laps[::3]), "copy": sum(laps[1::3])}
        if (loading := self._loader.lap()) is not None:
            seen["loader_cpu"] = loading
        if laps := self._trainer.communication.laps():
            seen["communication"] = [sum(laps[::2])]
        read = self._trainer.read
        if self._predictions:
            hits = [read_hits() for read_hits in self._predictions]
            seen["hits"] = np.sum(hits, 0).tolist()
            seen |= {"step_hits": np.array(hits).tolist()} if self._spec.report_every else {}
        if self._squares:
            half = self._spec.weight_decay / 2
            seen["penalties"] = {
                step: half * read([sums]).item() for step, sums in self._squares.items()
            }
        self._predictions, self._squares = [], {}
        fault = self._check_outputs()
        return Check(seen, fault or self._check_losses(seen))

    def _check_outputs(self) -> str | None:
        if self._output is None:
            return None
        xp = self._trainer.updater.xp
        total = self._trainer.read([xp.sum(xp.cast(self._output, xp.float32))])
        return None if np.isfinite(total).all() else "The model's outputs are not finite."

    def _check_losses(self, seen: dict[str, Any]) -> str | None:
        if not self._losses:
            return None
        read = self._trainer.read
        losses = read(self._losses).reshape(-1, self._spec.accumulate).mean(axis=1)
        seen["losses"] = losses.tolist()
        seen["learning_rate"] = self._schedule(self._position.step - 1)
        if self._trainer.updater.scales_loss:
            before, self._skipped = self._skipped, self._counter(SKIPPED_STEPS)
            seen["skipped"] = int(self._skipped - before)
            seen["loss_scale"] = self._counter(LOSS_SCALE)
        self._losses = []
        if np.isfinite(losses).all():
            return None
        first = int(np.argmin(np.isfinite(losses)))
        step = self._position.step - len(losses) + first + 1
        return f"The loss is {losses[first]} at step {step:,}, so the speed means nothing."

    def _counter(self, key: str) -> float:
        variable = self._trainer.variables.get(key)
        return 0.0 if variable is None else float(self._trainer.read([variable]).item())


def merge_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    if len(ranks) == 1:
        return ranks[0]
    ways: dict[str, Any] = {
        "losses": np.mean,
        "input_wait": np.mean,
        "copy": np.mean,
        "loader_cpu": np.mean,
        "hits": np.sum,
        "step_hits": np.sum,
        "skipped": np.max,
        "communication": np.concatenate,
    }
    shared = [key for key in ways if all(key in seen for seen in ranks)]
    return ranks[0] | {key: ways[key]([seen[key] for seen in ranks], 0).tolist() for key in shared}
