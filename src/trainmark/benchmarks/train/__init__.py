"""The training benchmark."""

import contextlib
import dataclasses
from pathlib import Path

from trainmark.benchmarks import reading
from trainmark.benchmarks.plans import loop_options, with_time_limits
from trainmark.benchmarks.train.feeds import real_feed, synthetic_feed
from trainmark.benchmarks.train.job import Job, prepare
from trainmark.benchmarks.train.scoring import evaluator_for, score_checkpoints
from trainmark.benchmarks.train.step_reports import StepReports
from trainmark.benchmarks.train.steps import Steps
from trainmark.benchmarks.train.storage import checkpoint_folder
from trainmark.benchmarks.train.utilisation import Utilisation
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import INTERRUPTION, Reporter
from trainmark.core.files import replacing
from trainmark.spec.notation import Span, span_steps, whole_steps
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.loop import Workload, run_loop
from trainmark.timing.stopping import SETTLING_STEPS, LoopOptions
from trainmark.training.evaluation import Scorer
from trainmark.training.position import Position
from trainmark.training.saving import Saver, StopOnSignal, resume
from trainmark.training.schedule import Schedule, make_schedule

TRACED_STEPS = 3
EPOCHS_TO_REACH_TARGET = 100.0


def run(spec: TrainSpec, report: Reporter, communicator: Communicator = SINGLE_PROCESS) -> None:
    job = prepare(spec, report, communicator)
    if spec.eval:
        score_checkpoints(job, report)
        return
    job = dataclasses.replace(job, spec=_with_length_resolved(job))
    spec, trainer = job.spec, job.trainer
    report.emit("facts", spec=spec.to_record())

    position, saver, scorer, pipeline = Position(), None, None, None
    if spec.checkpoint_dir:
        folder = checkpoint_folder(job)
        if resumed := resume(folder, trainer, communicator, report):
            position = resumed
            saver = Saver(
                folder, trainer, communicator, position, _steps_in(spec.checkpoint_every, job)
            )
    if spec.steps and spec.steps_include_resumed:
        if position.step >= spec.steps:
            raise UsageError(
                f"The checkpoint has had {position.step} steps, so none of {spec.steps} is left."
            )
        spec = dataclasses.replace(spec, steps=spec.steps - position.step)
        job = dataclasses.replace(job, spec=spec)
    if spec.scores_while_training:
        scorer = _scorer(job, position, report)
    plan = _plan(job, position)
    last_step = position.step + (plan.total_steps or (plan.warmup or 0) + (plan.steps or 0))
    schedule = _schedule(job, last_step)
    if spec.schedule in ("polynomial", "cosine"):
        report.emit("facts", spec={"lr_period": spec.lr_period or last_step})

    epoch = position.examples / job.data.size if job.data else None
    report.emit("work", unit=job.unit, epoch=epoch)
    utilisation = Utilisation(job, report)
    waits, batches_done = trainer.new_clock(), position.examples // spec.global_batch
    if job.data:
        shares = {
            "batch_size": job.own_batch,
            "rank": communicator.rank,
            "ranks": communicator.size,
        }
        options = reading.pipeline_options(spec, start=batches_done, **shares)
        pipeline = reading.open_pipeline(job.data, options, report, trainer.allocate_images)
    feed = real_feed(trainer, pipeline, waits) if pipeline else synthetic_feed(job, batches_done)
    workload = Steps(job, feed, schedule, position, waits).workload()
    if spec.report_every:
        workload = dataclasses.replace(workload, observe=StepReports(job, position, report))
    position.began = pauses.clock()
    with StopOnSignal(report) if saver else contextlib.nullcontext() as stop:
        hooks = [hook for hook in (saver, scorer, stop) if hook]
        reason = run_loop(workload, plan, report, hooks, communicator)
        valid = reason != "invalid"
        report.phase = "finish"
        if saver:
            saver.finish(report, save=valid)
        # A signal may also have come during that last save.
        if stop and valid and any(communicator.exchange(stop.is_due())):
            saved = f"Saved a checkpoint at step {position.step:,}, from which a rerun resumes."
            report.emit("progress", text=saved, done=None, total=None, lasting=True)
            report.note(saved)
            report.emit(INTERRUPTION)
            valid = False
    if pipeline:
        reading.report_reading(report, [pipeline.stats()], communicator)
    if scorer and valid:
        scorer.finish(report)
    if spec.trace and valid:
        _trace(job, workload, Path(spec.trace).expanduser(), report)
    if valid:
        utilisation.finish()
    trainer.finish()
    communicator.tell_controller_ranks(None)


def _with_length_resolved(job: Job) -> TrainSpec:
    spec = job.spec
    if spec.target_accuracy is not None:
        open_ended = not (spec.steps or spec.epochs)
        epochs = EPOCHS_TO_REACH_TARGET if open_ended else spec.epochs
        spec = dataclasses.replace(
            spec, epochs=epochs, eval_every=spec.eval_every or (None if spec.eval_at else "1epoch")
        )
    if spec.steps and spec.warmup is None and (spec.checkpoint_dir or spec.schedule != "constant"):
        # Here the count of all steps shapes the weights, so timing must not change it.
        spec = dataclasses.replace(spec, warmup=job.trainer.compile_steps + SETTLING_STEPS)
    return spec if spec.epochs else with_time_limits(spec)


def _steps_per_epoch(job: Job) -> float:
    spec = job.spec
    spans = [spec.lr_warmup, spec.lr_period, spec.checkpoint_every, spec.eval_every]
    spans += [*spec.lr_boundaries, *spec.eval_at]
    count = None if job.example_batch else job.examples.per_epoch
    if count is None and (spec.epochs or any(isinstance(span, str) for span in spans)):
        raise UsageError(f"The data of {spec.model} has no epochs. Give lengths in steps.")
    return (count or 0) / (spec.global_batch * spec.accumulate)


def _steps_in(span: Span | None, job: Job) -> float | None:
    return None if span is None else span_steps(span, _steps_per_epoch(job))


def _plan(job: Job, position: Position) -> LoopOptions:
    spec, remaining = job.spec, None
    if spec.epochs:
        done = position.examples / (spec.global_batch * spec.accumulate)
        left = spec.epochs * _steps_per_epoch(job) - done
        if round(left, 6) <= 0:
            raise UsageError(f"The checkpoint has had its {spec.epochs:g} epochs. Raise --epochs.")
        remaining = whole_steps(left)
        if remaining <= (spec.warmup or 0):
            raise UsageError(
                f"--warmup {spec.warmup} leaves none of the {remaining} steps to time."
            )
    return loop_options(spec, job.trainer.compile_steps, remaining)


def _schedule(job: Job, last_step: int) -> Schedule:
    if not job.spec.trains:
        return lambda step: 0.0
    return make_schedule(job.spec, _steps_per_epoch(job), last_step)


def _scorer(job: Job, position: Position, report: Reporter) -> Scorer:
    spec, held_out = job.spec, None
    if job.data:
        held_out = reading.open_held_out(spec, spec.eval_split, job.data, report)
        report.emit(
            "facts", spec={"eval_split": held_out.split}, data={"eval_examples": held_out.size}
        )
    at = [whole_steps(span_steps(span, _steps_per_epoch(job))) for span in spec.eval_at]
    evaluator, period = evaluator_for(job, held_out, report), _steps_in(spec.eval_every, job)
    return Scorer(evaluator, position, period, at, job.examples.per_epoch, spec.target_accuracy)


def _trace(job: Job, workload: Workload, path: Path, report: Reporter) -> None:
    report.progress(f"Tracing {TRACED_STEPS} more steps")
    with contextlib.ExitStack() as stack:
        if job.communicator.rank == 0:
            stack.enter_context(job.trainer.tracing(stack.enter_context(replacing(path))))
        for _ in range(TRACED_STEPS):
            workload.step()
        workload.wait()
