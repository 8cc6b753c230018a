"""The training benchmark."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from trainmark.benchmarks import reading
from trainmark.benchmarks.resolve import MIN_TIME as MIN_TIME
from trainmark.benchmarks.resolve import Resolution, RunLength
from trainmark.benchmarks.train.evaluation import evaluate_checkpoints, evaluator_for
from trainmark.benchmarks.train.fitting import saying_what_fits
from trainmark.benchmarks.train.job import Job, checkpoint_folder, prepare
from trainmark.benchmarks.train.profiling import (
    Utilisation,
    rate_multiples,
    report_operators,
    write_trace,
)
from trainmark.benchmarks.train.steps import (
    Steps,
    real_batches_on_device,
    synthetic_batches_on_device,
)
from trainmark.benchmarks.train.tf_cnn import ReportedSteps, remaining_length
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, Facts, Progress, Work
from trainmark.core.files import replacing as replacing
from trainmark.core.reporter import Reporter
from trainmark.core.result import DataInfo
from trainmark.data import Dataset
from trainmark.spec.notation import Span, span_steps, whole_steps
from trainmark.spec.plan import Plan
from trainmark.spec.tf_cnn import TfCnnSpec
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.loop import Workload as Workload
from trainmark.timing.loop import run_loop
from trainmark.timing.stopping import SETTLING_STEPS, LoopOptions
from trainmark.training.evaluation import EvalHook
from trainmark.training.schedule import Schedule, make_schedule
from trainmark.training.state import CheckpointHook, StopOnSignal, TrainState, resume

EPOCHS_TO_REACH_TARGET = 100.0
ASYNCHRONOUS_BLOCK_SECONDS = 2.0  # such workers drift apart only within a block


@dataclass(frozen=True, kw_only=True)
class Training:
    """A job that is ready for its first step."""

    job: Job
    train_state: TrainState
    length: RunLength
    loop: LoopOptions
    schedule: Schedule
    checkpoint_hook: CheckpointHook | None
    eval_hook: EvalHook | None


def run(
    spec: TrainSpec, plan: Plan, report: Reporter, communicator: Communicator = SINGLE_PROCESS
) -> None:
    resolved = Resolution(spec, plan, report)
    with saying_what_fits(spec, plan, lambda: resolved.get("batch_size")):
        with resolved:
            job = prepare(spec, plan, resolved, report, communicator)
            training = None if spec.eval else _set_up(job, resolved, report)
        if training:
            _train(training, report)
        else:
            evaluate_checkpoints(job, report)


def _set_up(job: Job, resolved: Resolution, report: Reporter) -> Training:
    spec, epochs, eval_every = job.spec, job.spec.epochs, job.spec.eval_every
    if spec.target_accuracy is not None:
        epochs = spec.epochs if spec.steps or spec.epochs else EPOCHS_TO_REACH_TARGET
        eval_every = eval_every or (None if spec.eval_at else "1epochs")
    length = RunLength.of(spec)
    if spec.steps and spec.warmup is None and (spec.checkpoint_dir or spec.schedule != "constant"):
        # Here the count of all steps shapes the weights, so timing must not change it.
        length = dataclasses.replace(length, warmup=job.trainer.compile_steps + SETTLING_STEPS)
    if not epochs:
        length = length.with_time_limits(job.config.device)
    resolved.add(epochs=epochs, eval_every=eval_every, **vars(length))
    per_epoch = _steps_per_epoch(job, epochs, eval_every)

    train_state, checkpoint_hook, eval_hook = TrainState(), None, None
    if spec.checkpoint_dir:
        folder = checkpoint_folder(job)
        if resumed := resume(folder, job.trainer, job.communicator, report):
            train_state, period = resumed, _steps_in(spec.checkpoint_every, per_epoch)
            checkpoint_hook = CheckpointHook(
                folder, job.trainer, job.communicator, train_state, period
            )
    if isinstance(spec, TfCnnSpec):
        length = remaining_length(spec, length, train_state)
    if spec.evaluates_while_training:
        evaluator = evaluator_for(job, _validation_data(job, resolved, report), report)
        at = [whole_steps(span_steps(span, per_epoch)) for span in spec.eval_at]
        period, size = _steps_in(eval_every, per_epoch), job.examples.per_epoch
        eval_hook = EvalHook(evaluator, train_state, period, at, size, spec.target_accuracy)

    remaining = _remaining_steps(job, train_state, epochs, per_epoch) if epochs else None
    loop = _loop_options(job, length, remaining)
    last_step = train_state.step + (remaining or (length.warmup or 0) + (length.steps or 0))
    if spec.schedule in ("polynomial", "cosine"):
        resolved.add(lr_period=spec.lr_period or last_step)
    return Training(
        job=job,
        train_state=train_state,
        length=length,
        loop=loop,
        schedule=make_schedule(spec, job.learning_rate, per_epoch, last_step),
        checkpoint_hook=checkpoint_hook,
        eval_hook=eval_hook,
    )


def _train(training: Training, report: Reporter) -> None:
    job, train_state = training.job, training.train_state
    checkpoint_hook, eval_hook = training.checkpoint_hook, training.eval_hook
    spec, trainer, communicator = job.spec, job.trainer, job.communicator
    epoch = train_state.examples / job.data.size if job.data else None
    report.emit(Work(job.unit, rate_multiples(job), epoch))
    utilisation, pipeline = Utilisation(job, report), None
    waits, batches_done = trainer.new_clock(), train_state.examples // job.config.global_batch
    if job.data:
        options = reading.pipeline_options(
            spec,
            job.own_batch,
            job.examples.size,
            job.loader_threads,
            start=batches_done,
            rank=job.data_rank,
            ranks=job.data_ranks,
        )
        pipeline = reading.open_batches(job.data, options, report, trainer.allocate_images)
    batches = (
        real_batches_on_device(trainer, pipeline, waits)
        if pipeline
        else synthetic_batches_on_device(job, batches_done)
    )
    parts = job, batches, training.schedule, train_state, waits
    if isinstance(spec, TfCnnSpec) and (period := spec.report_every):
        workload = ReportedSteps(
            *parts, period=period, length=training.length, report=report
        ).workload()
    else:
        workload = Steps(*parts).workload()

    train_state.began = pauses.clock()
    with StopOnSignal(report) if checkpoint_hook else contextlib.nullcontext() as stop:
        hooks = [hook for hook in (checkpoint_hook, eval_hook, stop) if hook]
        valid = run_loop(workload, training.loop, report, hooks, communicator) != "invalid"
        report.phase = "finish"
        if checkpoint_hook:
            checkpoint_hook.finish(report, save=valid)
        # A signal may also have come during that last save.
        if stop and valid and any(communicator.exchange(stop.is_due())):
            saved = f"Saved a checkpoint at step {train_state.step:,}, from which a rerun resumes."
            report.emit(Progress(saved, lasting=True))
            report.note(saved)
            report.emit(INTERRUPTION)
            valid = False
    if pipeline:
        reading.report_reading(report, [pipeline.stats()], communicator, job.unit == "images")
    if eval_hook and valid:
        eval_hook.finish(report)
    if spec.profile and valid:
        report_operators(workload, job, report)
    if (trace := job.config.plan.paths.trace) and valid:
        write_trace(job, workload, Path(trace).expanduser(), report)
    if valid:
        utilisation.finish()
    trainer.finish()


def _loop_options(job: Job, length: RunLength, total_steps: int | None) -> LoopOptions:
    costly_ends = job.config.device == "gpu" or job.config.plan.is_distributed(job.spec)
    options = length.loop_options(costly_ends, job.trainer.compile_steps, total_steps)
    if job.spec.asynchronous:
        return dataclasses.replace(options, block_seconds=ASYNCHRONOUS_BLOCK_SECONDS)
    return options


def _steps_per_epoch(job: Job, epochs: float | None, eval_every: Span | None) -> float:
    """0 for data that has no epochs."""
    spec = job.spec
    spans = [spec.lr_warmup, spec.lr_period, spec.checkpoint_every, eval_every]
    spans += [*spec.lr_boundaries, *spec.eval_at]
    count = None if job.unit == "samples" else job.examples.per_epoch
    if count is None and (epochs or any(isinstance(span, str) for span in spans)):
        raise UsageError(f"The data of {spec.model} has no epochs. Give lengths in steps.")
    return (count or 0) / (job.config.global_batch * spec.accumulate)


def _steps_in(span: Span | None, per_epoch: float) -> float | None:
    return None if span is None else span_steps(span, per_epoch)


def _remaining_steps(job: Job, train_state: TrainState, epochs: float, per_epoch: float) -> int:
    spec = job.spec
    left = epochs * per_epoch - train_state.examples / (job.config.global_batch * spec.accumulate)
    if round(left, 6) <= 0:
        raise UsageError(f"The checkpoint has already trained {epochs:g} epochs. Raise --epochs.")
    if (remaining := whole_steps(left)) <= (spec.warmup or 0):
        raise UsageError(f"--warmup {spec.warmup} leaves none of the {remaining} steps to time.")
    return remaining


def _validation_data(job: Job, resolved: Resolution, report: Reporter) -> Dataset | None:
    if not job.data:
        return None
    spec, plan, classes = job.spec, job.config.plan, job.examples.classes
    data = reading.open_validation(spec, plan, spec.eval_split, job.data, classes, report)
    is_halved = getattr(job.model, "task", None) == "sequence_to_sequence"
    if is_halved and (tokens := len(getattr(data, "span", ()))) <= job.examples.size // 2 + 1:
        raise UsageError(
            f"The evaluation split has {tokens:,} tokens, which the encoder would take all of. "
            "Use more text, or a shorter --sequence-length."
        )
    resolved.add(eval_split=data.split)
    report.emit(Facts(data=DataInfo(eval_examples=data.size)))
    return data
