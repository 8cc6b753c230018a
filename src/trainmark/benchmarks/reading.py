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
from trainmark.machine.limits import usable_cores
from trainmark.machine.packages import with_missing_packages
from trainmark.spec.input import InputSpec
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator

RECORDED_CLASS_NAMES = 20


def open_split(spec: TrainSpec | InputSpec, plan: Plan, split: str, report: Reporter) -> Dataset:
    return _open(spec, _data_path(plan), split, spec.classes, report)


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


def report_reading(
    report: Reporter, own: list[PipelineStats], communicator: Communicator = SINGLE_PROCESS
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
    if fetched and sum(fetched) < read / 2:
        report.note(
            f"{1 - sum(fetched) / read:.0%} of the bytes came from the page cache, so this says "
            "little about storage. --cold evicts the files before the first pass."
        )
