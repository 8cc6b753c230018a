"""The benchmark of input pipelines."""

import dataclasses
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from trainmark.benchmarks import reading
from trainmark.benchmarks.plans import loop_options, with_time_limits
from trainmark.benchmarks.train.feeds import real_feed
from trainmark.benchmarks.train.job import Job, prepare
from trainmark.benchmarks.train.steps import Steps
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.data import Batch, Dataset, Pipeline, PipelineOptions, PipelineStats
from trainmark.frameworks.runtime import python_facts
from trainmark.machine.limits import usable_cores
from trainmark.models.registry import DATASETS
from trainmark.spec.input import InputSpec
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.training.position import Position

# Each is `load(dataset, options, workers)`, and gives batches for `options.epochs`, or endlessly.
PEER_LOADERS = {
    "dataloader": "trainmark.benchmarks.input.dataloader:load",
    "tfdata": "trainmark.benchmarks.input.tfdata:load",
    "slicing": "trainmark.benchmarks.input.plain:slices",
    "generator": "trainmark.benchmarks.input.plain:rows",
}

Load = Callable[[Dataset, PipelineOptions], Iterable[Batch]]


def run(spec: InputSpec, report: Reporter) -> None:
    job = prepare(_train_spec(spec), report) if spec.model else None
    data = job.data if job and job.data else reading.open_split(spec, spec.split or "train", report)
    spec = _resolved(spec, data, job, report)
    report.emit("facts", spec=spec.to_record(), software=python_facts())
    ours = OurLoader(job, report)
    load = ours.load if spec.loader == "trainmark" else _peer(spec)
    options = reading.pipeline_options(spec, epochs=1 if spec.restart else None)
    batches = _endless(load, data, options)
    if spec.switch_every:
        held_out = reading.open_held_out(spec, None, data, report)
        validation = _endless(load, held_out, reading.pipeline_options(spec, training=False))
        batches = _alternate([batches, validation], spec.switch_every)
    workload = _feeding(job, spec, batches) if job else _alone(spec, data, batches)
    report.emit("work", unit="images")
    run_loop(workload, loop_options(spec, job.trainer.compile_steps if job else 1), report)
    if spec.loader == "trainmark":
        reading.report_reading(report, ours.stats())


class OurLoader:
    def __init__(self, job: Job | None, report: Reporter) -> None:
        self._allocate, self._report = job and job.trainer.allocate_images, report
        self._ended: list[PipelineStats] = []
        self._current: Pipeline | None = None

    def load(self, data: Dataset, options: PipelineOptions) -> Iterator[Batch]:
        with reading.open_pipeline(data, options, self._report, self._allocate) as pipeline:
            if options.training:
                self._ended, self._current = self.stats(), pipeline
            yield from pipeline

    def stats(self) -> list[PipelineStats]:
        """Of the pipelines that have served training batches."""
        return [*self._ended, self._current.stats()] if self._current else []


def _train_spec(spec: InputSpec) -> TrainSpec:
    shared = {each.key for each in options_of(TrainSpec)}
    return TrainSpec.from_options({k: v for k, v in spec.to_options().items() if k in shared})


def _resolved(spec: InputSpec, data: Dataset, job: Job | None, report: Reporter) -> InputSpec:
    threaded = spec.loader not in ("slicing", "generator")
    if spec.loader_threads == 0 and spec.loader != "dataloader":
        raise UsageError("--loader-threads 0 is for --loader dataloader alone.")
    if spec.loader_threads is None and threaded:
        spec = dataclasses.replace(spec, loader_threads=usable_cores())
    size = spec.image_size or data.image_size or DATASETS["imagenet"].size
    if data.image_size not in (None, size):
        raise UsageError(f"The images in {spec.data} have size {data.image_size}, not {size}.")
    spec = dataclasses.replace(
        reading.with_data_resolved(spec, data, report),
        image_size=job.spec.image_size if job else size,
        classes=data.classes,
        device=job.spec.device if job else "cpu",
        threads=job.spec.threads if job else spec.threads,
    )
    return with_time_limits(spec)


def _peer(spec: InputSpec) -> Load:
    try:
        return partial(pkgutil.resolve_name(PEER_LOADERS[spec.loader]), workers=spec.loader_threads)
    except ModuleNotFoundError as error:
        message = f"--loader {spec.loader} needs {error.name}. Run `pip install {error.name}`."
        raise UsageError(message) from None


def _endless(load: Load, data: Dataset, options: PipelineOptions) -> Iterator[Batch]:
    """Full batches, from a loader that is started again whenever it ends."""
    if data.size < options.batch_size:
        raise UsageError(f"The {data.split} split has {data.size} examples, fewer than a batch.")
    for start in itertools.count():
        changed = dataclasses.replace(
            options, seed=options.seed + start, cold=options.cold and not start
        )
        yield from (
            batch for batch in load(data, changed) if len(batch.labels) == options.batch_size
        )


def _alternate(sources: list[Iterator[Batch]], every: int) -> Iterator[Batch]:
    for source in itertools.cycle(sources):
        yield from itertools.islice(source, every)


def _alone(spec: InputSpec, data: Dataset, batches: Iterator[Batch]) -> Workload:
    wanted = (spec.batch_size, spec.image_size, spec.image_size, data.channels)
    last: list[Batch] = []

    def step() -> None:
        last[:] = [next(batches)]

    def check() -> Check:
        images, labels = last[0]
        right = images.shape == wanted and 0 <= labels.min() <= labels.max() < data.classes
        return Check({}, None if right else f"A batch has shape {images.shape}, or a wrong label.")

    return Workload(step=step, wait=lambda: None, check=check, work_per_step=spec.batch_size)


def _feeding(job: Job, spec: InputSpec, batches: Iterator[Batch]) -> Workload:
    trainer, rate = job.trainer, job.spec.learning_rate or 0.0
    waits = trainer.new_clock()
    feed = real_feed(trainer, batches, waits)
    if spec.copy_back:
        feed = (batch for batch in feed if trainer.read([batch.inputs]).size)
    steps = Steps(job, feed, lambda step: rate, Position(), waits)
    if spec.switch_every is None:
        return steps.workload()
    every = spec.switch_every
    turns = (turn for turn in itertools.cycle([steps.train, steps.infer]) for _ in range(every))
    return dataclasses.replace(steps.workload(), step=lambda: next(turns)())
