"""The benchmark of input pipelines."""

import dataclasses
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from trainmark.benchmarks import reading
from trainmark.benchmarks.resolve import MIN_TIME as MIN_TIME
from trainmark.benchmarks.resolve import Resolution, RunLength
from trainmark.benchmarks.train.job import Job, prepare
from trainmark.benchmarks.train.steps import Steps, real_batches_on_device
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts, Work
from trainmark.core.reporter import Reporter
from trainmark.data import Batch, Dataset, Pipeline, PipelineOptions, PipelineStats
from trainmark.frameworks.runtime import python_facts
from trainmark.machine.limits import usable_cores
from trainmark.models.registry import DATASETS
from trainmark.spec.input import InputSpec
from trainmark.spec.options import options_of
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.training.state import TrainState

# Each is `load(dataset, options, workers)`, and gives batches for `options.epochs`, or endlessly.
PEER_LOADERS = {
    "dataloader": "trainmark.benchmarks.input.dataloader:load",
    "tfdata": "trainmark.benchmarks.input.tfdata:load",
    "slicing": "trainmark.benchmarks.input.plain:slices",
    "generator": "trainmark.benchmarks.input.plain:rows",
}

Load = Callable[[Dataset, PipelineOptions], Iterable[Batch]]


def run(spec: InputSpec, plan: Plan, report: Reporter) -> None:
    with Resolution(spec, plan, report) as resolved:
        job = _prepare_model(spec, plan, resolved, report) if spec.model else None
        if job and job.data:
            data = job.data
        else:
            data = reading.open_split(spec, plan, spec.split or "train", report)
            reading.report_dataset(plan, data, resolved, report)
        threads, size = _loader_threads(spec), _image_size(spec, data, job)
        device = job.config.device if job else "cpu"
        length = RunLength.of(spec).with_time_limits(device)
        resolved.add(loader_threads=threads, image_size=size, classes=data.classes, device=device)
        resolved.add(**vars(length))
    report.emit(Facts(software=python_facts()))
    ours = OurLoader(job, report)
    load = ours.load if spec.loader == "trainmark" else _peer(spec.loader, threads)
    options = partial(reading.pipeline_options, spec, spec.batch_size, size, threads)
    batches = _endless(load, data, options(epochs=1 if spec.restart else None))
    if spec.switch_every:
        validation = reading.open_validation(spec, plan, None, data, data.classes, report)
        others = _endless(load, validation, options(training=False))
        batches = _alternate([batches, others], spec.switch_every)
    workload = _with_model(job, spec, batches) if job else _alone(spec, size, data, batches)
    report.emit(Work("images"))
    compile_steps = job.trainer.compile_steps if job else 1
    run_loop(workload, length.loop_options(device == "gpu", compile_steps), report)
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


def _prepare_model(spec: InputSpec, plan: Plan, resolved: Resolution, report: Reporter) -> Job:
    keys, own = {each.key for each in options_of(TrainSpec)}, spec.to_options()
    training = TrainSpec.from_options({key: own[key] for key in own.keys() & keys})
    job = prepare(training, plan, resolved, report)
    if job.unit == "tokens":
        raise UsageError(f"`run input` measures image loaders, and {spec.model} reads tokens.")
    resolved.add(model=spec.model)  # recorded as it was asked for, even by an alias
    return job


def _loader_threads(spec: InputSpec) -> int | None:
    if spec.loader_threads == 0 and spec.loader != "dataloader":
        raise UsageError("--loader-threads 0 works only with --loader dataloader.")
    if spec.loader_threads is None and spec.loader not in ("slicing", "generator"):
        return usable_cores()
    return spec.loader_threads


def _image_size(spec: InputSpec, data: Dataset, job: Job | None) -> int:
    size = spec.image_size or data.image_size or DATASETS["imagenet"].size
    if data.image_size not in (None, size):
        raise UsageError(f"The images in {spec.data} have size {data.image_size}, not {size}.")
    return job.examples.size if job else size


def _peer(loader: str, threads: int | None) -> Load:
    try:
        return partial(pkgutil.resolve_name(PEER_LOADERS[loader]), workers=threads)
    except ModuleNotFoundError as error:
        message = f"--loader {loader} needs {error.name}. Run `pip install {error.name}`."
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


def _alone(spec: InputSpec, size: int, data: Dataset, batches: Iterator[Batch]) -> Workload:
    wanted = (spec.batch_size, size, size, data.channels)
    last: list[Batch] = []

    def step() -> None:
        last[:] = [next(batches)]

    def check() -> Check:
        images, labels = last[0]
        right = images.shape == wanted and 0 <= labels.min() <= labels.max() < data.classes
        return Check(
            error=None if right else f"A batch has shape {images.shape}, or a wrong label."
        )

    return Workload(step=step, wait=lambda: None, check=check, work_per_step=spec.batch_size)


def _with_model(job: Job, spec: InputSpec, batches: Iterator[Batch]) -> Workload:
    trainer = job.trainer
    waits = trainer.new_clock()
    on_device = real_batches_on_device(trainer, batches, waits)
    if spec.copy_back:
        on_device = (batch for batch in on_device if trainer.read([batch.inputs]).size)
    steps = Steps(job, on_device, lambda step: job.learning_rate, TrainState(), waits)
    if spec.switch_every is None:
        return steps.workload()
    every = spec.switch_every
    turns = (turn for turn in itertools.cycle([steps.train, steps.infer]) for _ in range(every))
    return dataclasses.replace(steps.workload(), step=lambda: next(turns)())
