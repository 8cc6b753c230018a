"""Opening `--data`, and reporting how it was read."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from trainmark.benchmarks.resolve import Resolution
from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.paths import cache_dir
from trainmark.core.reporter import Reporter
from trainmark.core.result import DataInfo
from trainmark.data import Dataset, Pipeline, PipelineOptions, PipelineStats, open_dataset
from trainmark.data.formats import NoImagesError
from trainmark.data.text import corpus
from trainmark.data.text.corpus import TextDataset
from trainmark.data.text.pipeline import TextPipeline
from trainmark.data.text.token_files import contents_digest
from trainmark.machine.limits import usable_cores
from trainmark.machine.packages import with_missing_packages
from trainmark.spec.input import InputSpec
from trainmark.spec.options import options_of
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.training.trainer import IGNORED_LABEL

RECORDED_CLASS_NAMES = 20

_IMAGE_OPTIONS = (
    *("image_size", "label_offset", "distortions", "resize", "cache", "cold", "skip_bad"),
    *("loader_threads", "prefetch"),
)


def open_split(spec: TrainSpec | InputSpec, plan: Plan, split: str, report: Reporter) -> Dataset:
    """Text has no examples until `cut_text` has run."""
    path = _data_path(plan)
    if isinstance(spec, InputSpec):
        return _open(spec, path, split, spec.classes, report)
    if not (spec.tokenizer and path.exists()):
        try:
            return _open(spec, path, split, spec.classes, report)
        except NoImagesError as error:
            if not corpus.find_files(path):
                kinds = ", ".join(corpus.SUFFIXES)
                raise UsageError(f"{error} Language models read files of {kinds}.") from None
    return _open_text(spec, plan, split, report)


def _open_text(spec: TrainSpec, plan: Plan, split: str, report: Reporter) -> TextDataset:
    given = "tokenizer" if spec.tokenizer else "default_tokenizer"
    source: dict[str, Any] = {given: plan.paths.tokenizer}
    text = corpus.open_text(_data_path(plan).absolute(), split, progress=report.progress, **source)
    for each in options_of(TrainSpec):
        if each.name in _IMAGE_OPTIONS and getattr(spec, each.name) != each.default:
            raise UsageError(f"{each.flag} has no effect on {spec.data}: it holds text.")
    return text


def cut_text(
    spec: TrainSpec,
    plan: Plan,
    text: TextDataset,
    length: int,
    resolved: Resolution,
    report: Reporter,
) -> TextDataset:
    """Tokenize it if need be, and report it."""
    text = text.in_sequences(length, training=not spec.eval)
    for note in text.notes:
        report.note(note)
    tokenizer = Paths.of(spec).tokenizer if text.tokenizer else None  # as the user named it
    info = DataInfo(
        format=text.format,
        examples=text.size,
        bytes=text.file_bytes,
        tokens=len(text.span),
        vocabulary=text.classes,
        digest=contents_digest(text.files, report.progress),
        tokenizer=tokenizer,
        tokenizer_digest=text.tokenizer.digest if text.tokenizer else None,
    )
    report.emit(Facts(data=info))
    resolved.add(data=str(_data_path(plan).resolve()), split=text.split, tokenizer=tokenizer)
    return text


def _open(
    spec: TrainSpec | InputSpec, path: Path, split: str, classes: int | None, report: Reporter
) -> Dataset:
    report.progress(f"Counting the examples in {path}")
    dataset = with_missing_packages(
        lambda: open_dataset(
            path,
            split,
            label_offset=spec.label_offset,
            classes=classes,
            skip_bad=spec.skip_bad,
            allow_one_class=spec.benchmark == "input",
        )
    )
    for note in dataset.notes:
        report.note(note)
    return dataset


def open_validation(
    spec: TrainSpec | InputSpec,
    plan: Plan,
    split: str | None,
    trained: Dataset,
    classes: int,
    report: Reporter,
) -> Dataset:
    validation: Dataset
    if isinstance(trained, TextDataset) and isinstance(spec, TrainSpec):
        text = _open_text(spec, plan, split or "val", report)
        validation = text.in_sequences(trained.sequence_length, training=False)
    else:
        validation = _open(spec, _data_path(plan).resolve(), split or "val", classes, report)
    if split is None and validation.split == trained.split:
        raise UsageError(f"The validation split, {trained.split}, is the one being trained on.")
    return validation


def report_dataset(plan: Plan, dataset: Dataset, resolved: Resolution, report: Reporter) -> None:
    info = DataInfo(
        format=dataset.format,
        examples=dataset.size,
        channels=dataset.channels,
        bytes=dataset.file_bytes,
        classes=dataset.classes_found,
        class_names=dataset.class_names and dataset.class_names[:RECORDED_CLASS_NAMES],
    )
    report.emit(Facts(data=info))
    resolved.add(data=str(_data_path(plan).resolve()), split=dataset.split)


def _data_path(plan: Plan) -> Path:
    assert plan.paths.data
    return Path(plan.paths.data).expanduser()


def pipeline_options(
    spec: TrainSpec | InputSpec, batch_size: int, image_size: int, threads: int | None, **rest: Any
) -> PipelineOptions:
    options = PipelineOptions(
        batch_size=batch_size,
        image_size=image_size,
        training=True,
        seed=spec.seed,
        threads=threads or usable_cores(),
        prefetch=spec.prefetch,
        distortions=spec.distortions and rest.get("training", True),
        resize=spec.resize,
        skip_bad=spec.skip_bad,
        cache=cache_dir() / "decoded" if spec.cache else None,
        cold=spec.cold,
    )
    return dataclasses.replace(options, **rest)


def open_pipeline(
    dataset: Dataset, options: PipelineOptions, report: Reporter, allocate: Any = None
) -> Pipeline:
    if dataset.image_size is None:  # loader threads import it only when they meet a rare format
        with_missing_packages(lambda: importlib.import_module("PIL"))
    return with_missing_packages(
        lambda: Pipeline(dataset, options, allocate=allocate, progress=report.progress)
    )


def open_batches(
    dataset: Dataset, options: PipelineOptions, report: Reporter, allocate: Any
) -> Pipeline | TextPipeline:
    if isinstance(dataset, TextDataset):
        return TextPipeline(dataset, options, IGNORED_LABEL)
    return open_pipeline(dataset, options, report, allocate)


def report_reading(
    report: Reporter,
    own: list[PipelineStats],
    communicator: Communicator = SINGLE_PROCESS,
    can_evict: bool = True,
) -> None:
    """Totals over each rank's pipelines, which ran one after another."""
    ranks = communicator.exchange([dataclasses.asdict(part) for part in own])
    parts = [PipelineStats(**part) for theirs in ranks for part in theirs]
    read = sum(part.bytes_read for part in parts)
    skipped = sum(max(part["skipped"] for part in theirs) for theirs in ranks)
    fetched = [part.storage_bytes for part in parts if part.storage_bytes is not None]
    report.metric("data_passes", sum(part.passes for part in own), "passes")
    report.metric("bytes_read", read, "bytes")
    report.metric("storage_bytes", sum(fetched) if fetched else None, "bytes")
    report.metric("skipped_examples", skipped, "examples")
    if parts[0].cache_resolution:
        first = parts[0]
        report.emit(
            Facts(
                data=DataInfo(
                    cache_resolution=first.cache_resolution, cache_bytes=first.cache_bytes
                )
            )
        )
    if skipped:
        report.note(f"Skipped {skipped:,} damaged example(s).")
    if fetched and sum(fetched) < read / 2 and can_evict:
        report.note(
            f"{1 - sum(fetched) / read:.0%} of the bytes came from the page cache, so this says "
            "little about storage. --cold evicts the files before the first pass."
        )
