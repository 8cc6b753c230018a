"""The original's output: the header, and events as its lines."""

import importlib.metadata
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from trainmark.core.events import Block, Evaluation, Event
from trainmark.frameworks import FRAMEWORKS
from trainmark.spec.tf_cnn import StepReport
from trainmark.tf_cnn import mlperf
from trainmark.tf_cnn.translate import evaluates_during_training
from trainmark.timing.meter import COMPILE

if TYPE_CHECKING:
    from trainmark.tf_cnn.benchmark_cnn import BenchmarkCNN


RULE = "-" * 64


def header_lines(bench: "BenchmarkCNN") -> Iterator[str]:
    for name, value in _fields(bench):
        yield f"{name + ':' if name else '':<12} {value}"
    yield "=" * 10


def _fields(bench: "BenchmarkCNN") -> Iterator[tuple[str, object]]:
    params, mode = bench.params, bench.params.variable_update
    activity = (
        "evaluation" if params.eval else "forward only" if params.forward_only else "training"
    )
    yield FRAMEWORKS[bench.framework].title, _version(bench.framework)
    yield "Model", bench.model.get_model_name()
    yield (
        "Dataset",
        bench.dataset.name + (" (synthetic)" if bench.dataset.use_synthetic_gpu_inputs() else ""),
    )
    yield "Mode", activity + (" + evaluation" if evaluates_during_training(params) else "")
    yield "SingleSess", mode == "distributed_all_reduce"
    yield "Batch size", f"{bench.batch_size * bench.num_workers} global"
    yield "", f"{bench.model.get_batch_size()} per device"
    if params.batch_group_size > 1:
        # The misspelling is the original's.
        yield "", f"{params.batch_group_size} batches per prepocessing group"
    yield "Num batches", bench.num_eval_batches if params.eval else bench.num_batches
    yield "Num epochs", f"{bench.num_eval_epochs if params.eval else bench.num_epochs:.2f}"
    yield "Devices", [f"/{bench.device}:{index}" for index in range(params.num_gpus)]
    yield "NUMA bind", False
    yield "Data format", bench.data_format
    yield "Optimizer", params.optimizer
    yield "Variables", mode
    if mode == "replicated" or mode.endswith("all_reduce"):
        yield "AllReduce", params.all_reduce_spec
    if params.job_name:
        yield "Sync", params.cross_replica_sync
    if params.staged_vars:
        yield "Staged vars", True
    if mode == "horovod":
        yield "Horovod on", bench.device


def _version(framework: str) -> str:
    """Major and minor. Importing the framework to ask would take seconds."""
    names = [framework, f"{framework}-cpu", f"{framework}-rocm"]
    if framework == "tensorflow":
        names.append("tf-nightly")
    found = (each.version for name in names for each in importlib.metadata.distributions(name=name))
    pinned = FRAMEWORKS[framework].requirement["cpu"].partition("==")[2]
    return ".".join((pinned or next(found, "unknown")).split(".")[:2])


class Lines:
    """`batch` is what one step of a line's scope takes; `job_batch` is the whole job's."""

    def __init__(
        self,
        params: Any,
        batch: int,
        job_batch: int,
        last_step: int,
        log: Callable[[str], None],
        digits: int,
    ) -> None:
        self.times: list[float] = []
        self.seconds, self.last_loss, self.resumed_at = 0.0, 0.0, 0
        self.accuracies: dict[str, float] = {}
        self._params, self._batch, self._job_batch, self._last_step = (
            params,
            batch,
            job_batch,
            last_step,
        )
        self._log, self._digits = log, digits
        self._shows_accuracy = params.print_training_accuracy or params.forward_only
        self._window: list[Block] = []
        self._timed: list[Block] = []  # this evaluation's batches after compilation
        self._eval_batches = self._scored_at = 0

    @property
    def images_per_second(self) -> float:
        return len(self.times) * self._job_batch / self.seconds

    def on_event(self, event: Event) -> None:
        if isinstance(event, StepReport):
            self._steps(event)
        elif isinstance(event, Block) and self._params.eval:
            self._evaluation_batch(event)
        elif isinstance(event, Evaluation):
            self._evaluation(event)

    def print_total(self, rate: float) -> None:
        for line in (RULE, f"total images/sec: {rate:.2f}", RULE):
            self._log(line)

    def _steps(self, block: StepReport) -> None:
        params, self.resumed_at = self._params, block.resumed_at
        if block.first < 1:
            return
        if block.first == 1:
            self._log("Done warm up")
            accuracies = "\ttop_1_accuracy\ttop_5_accuracy" if self._shows_accuracy else ""
            self._log(f"Step\tImg/sec\t{params.loss_type_to_report}{accuracies}")
        self.seconds += block.seconds
        penalties = block.penalties if params.loss_type_to_report == "total_loss" else {}
        for index, seconds in enumerate(block.times):
            self.times.append(seconds)
            step, loss = len(self.times), block.losses[index] if block.losses else 0.0
            penalty = penalties.get(str(step), 0.0)
            self.last_loss = float("nan") if loss is None or penalty is None else loss + penalty
            if step == 1 or step % params.display_every == 0:
                correct = block.step_hits[index] if block.step_hits else []
                figures = [self.last_loss, *(count / self._batch for count in correct)]
                self._log(
                    "\t".join(
                        [str(step), self._speed(), *(f"{x:.{self._digits}f}" for x in figures)]
                    )
                )

    def _speed(self) -> str:
        times, smoothing = np.array(self.times), self._params.display_perf_ewma
        weights = (1 - smoothing) ** np.arange(len(times))[::-1] if smoothing else None
        speeds, mean = self._batch / times, self._batch / np.average(times, weights=weights)
        jitter = 1.4826 * np.median(np.abs(speeds - np.median(speeds)))
        uncertainty = speeds.std() / len(times) ** 0.5
        return f"images/sec: {mean:.1f} +/- {uncertainty:.1f} (jitter = {jitter:.1f})"

    def _evaluation_batch(self, block: Block) -> None:
        if not self._eval_batches:
            self._log(f"Successfully loaded model from {self._params.train_dir}.")
        self._eval_batches += 1
        if block.phase != COMPILE:
            self._window.append(block)
            self._timed.append(block)
        if self._eval_batches % self._params.display_every == 0 and self._window:
            self._log(f"{self._eval_batches}\t{_rate(self._window):.1f} examples/sec")
            self._window = []

    def _evaluation(self, event: Evaluation) -> None:
        step, top_1 = int(event.step or 0), event.top_1 or 0.0
        target = self._params.stop_at_top_1_accuracy
        top_5, during = event.top_5 or 0.0, evaluates_during_training(self._params)
        final = step >= self._last_step
        if during and final:
            self._log("Done with training")
        if during:
            self._log(f"Running {'final ' if final else ''}evaluation at global_step {step}")
        scores = f"Accuracy @ 1 = {top_1:.4f} Accuracy @ 5 = {top_5:.4f}"
        self._log(f"{scores} [{event.examples} examples]")
        self.accuracies = {"top_1_accuracy": top_1, "top_5_accuracy": top_5}
        mlperf.log_evaluation(event, (step - self._scored_at) * self._job_batch, target)
        self._scored_at = step
        if not during:
            self.print_total(_rate(self._timed) if self._timed else event.examples / event.seconds)
            self._eval_batches, self._window, self._timed = 0, [], []
        elif not final and target and top_1 >= target:
            self._log(f"Stopping, as eval accuracy at least {target} was reached")
            self._log("Done with training")
        elif not final:
            self._log("Resuming training")


def _rate(blocks: list[Block]) -> float:
    return float(sum(block.work for block in blocks) / sum(block.seconds for block in blocks))
