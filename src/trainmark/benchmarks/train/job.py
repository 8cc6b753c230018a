"""Resolve every automatic choice of a training run, and build its trainer."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainmark.accelerators.cuda import Gpu
from trainmark.benchmarks.ranks import agree_and_report
from trainmark.benchmarks.reading import open_split, with_data_resolved
from trainmark.benchmarks.train.models import Chosen, choose_model, refuse_unused_options
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.data import Dataset
from trainmark.frameworks.runtime import Runtime, start_runtime
from trainmark.machine.limits import usable_cores
from trainmark.models import Graph
from trainmark.models.registry import InputShape
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.meter import COMPILE
from trainmark.training.rules import RULES
from trainmark.training.trainer import Trainer

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_models import UserModel

LARGE_GPU_MEMORY = 38 * 2**30


@dataclass(frozen=True)
class Job:
    spec: TrainSpec
    model: "Graph | UserModel"
    trainer: Trainer
    communicator: Communicator
    examples: InputShape
    data: Dataset | None
    gpu: Gpu | None
    example_batch: Any = None  # a user's own inputs and targets, on the device

    @property
    def unit(self) -> str:
        return "samples" if self.example_batch else "images" if self.examples.channels else "tokens"

    @property
    def work_per_batch(self) -> int:
        return self.spec.global_batch * (self.examples.size if self.unit == "tokens" else 1)

    @property
    def own_batch(self) -> int:
        """This process's share of a batch: one device's, or all of them outside PyTorch."""
        return self.spec.global_batch // self.communicator.size


def prepare(
    spec: TrainSpec,
    report: Reporter,
    communicator: Communicator = SINGLE_PROCESS,
    *,
    dropout: bool = True,
) -> Job:
    asked, data = spec, None
    if spec.data:
        data = open_split(spec, spec.split or ("val" if spec.eval else "train"), report)
        spec = with_data_resolved(spec, data, report)
    runtime, spec = start_runtime(spec, report, communicator)
    if data and not spec.loader_threads:
        spec = dataclasses.replace(
            spec, loader_threads=spec.threads if communicator.size > 1 else usable_cores()
        )
    spec = dataclasses.replace(spec, precision=runtime.choose_precision(spec.precision))
    spec = runtime.resolve(spec, report)
    report.progress(f"Building {spec.model}")
    chosen = choose_model(spec, data)
    refuse_unused_options(asked, chosen)
    model, example_batch = chosen.model, None
    if not isinstance(model, Graph):
        spec, chosen = _probed(spec, asked, chosen, data, report)
        runtime.choose_precision(spec.precision)  # the module may have brought its own
    spec = _with_model_resolved(spec, chosen, runtime)
    terms = {"the count of examples": data and data.size, "the model": model.fingerprint}
    agree_and_report(spec, runtime.gpu, report, communicator, **terms)
    if isinstance(model, Graph):
        model = model if dropout else model.without_dropout()
        _check_batch_norm(model, spec)
        trainer = runtime.trainer(spec, model)
        report.metric("flops_per_sample", model.flops // model.samples_per_input, "FLOPs")
    else:
        from trainmark.frameworks.torch.user_models import UserTrainer

        trainer = UserTrainer(spec, communicator, model)
        example_batch = trainer.example_batch() if chosen.has_own_batch else None
    job = Job(spec, model, trainer, communicator, chosen.examples, data, runtime.gpu, example_batch)
    report.metric("parameters", model.parameter_count, "parameters")
    report.emit("facts", spec=spec.to_record(), settings=trainer.settings)
    _report_model(job, report)
    return job


def _probed(
    spec: TrainSpec, asked: TrainSpec, chosen: Chosen, data: Dataset | None, report: Reporter
) -> tuple[TrainSpec, Chosen]:
    from trainmark.frameworks.torch.probing import probe

    assert not isinstance(chosen.model, Graph)
    known = {"batch_size": spec.batch_size or chosen.model.built_for}
    report.emit("facts", spec=spec.to_record() | known)  # should a trial run out of memory
    start = pauses.clock()
    spec = probe(chosen.model, spec, asked, chosen.examples, report)
    report.emit("block", phase=COMPILE, steps=0, work=0, seconds=pauses.clock() - start)
    if asked.classes not in (None, spec.classes) and not chosen.passed & {"classes", "num_classes"}:
        raise UsageError(
            f"--classes has no effect on {spec.model}: it has {spec.classes} outputs, and its "
            "function has no `classes` parameter."
        )
    if data and spec.classes and spec.classes < data.classes:
        raise UsageError(f"{spec.model} has {spec.classes} outputs for {data.classes} classes.")
    examples = chosen.examples._replace(classes=spec.classes or chosen.examples.classes)
    return spec, chosen._replace(examples=examples)


def _report_model(job: Job, report: Reporter) -> None:
    spec, model, (size, channels, *_) = job.spec, job.model, job.examples
    count = spec.batch_size or 0
    shapes = {"images": [count, channels, size, size]} if channels else {"tokens": [count, size]}
    in_nats = spec.loss == "cross_entropy"
    loss = "cross-entropy" if in_nats else "mean of the output"
    if not isinstance(model, Graph):
        shapes = model.input_shapes(count) if job.example_batch else shapes
        if model.objective:
            loss, in_nats = model.objective.description, model.objective.in_nats
    facts = {"input_shapes": shapes, "loss": loss if spec.trains else None}
    report.emit("facts", model=facts, loss_unit="nats" if in_nats else "unitless")


def _with_model_resolved(spec: TrainSpec, chosen: Chosen, runtime: Runtime) -> TrainSpec:
    examples = chosen.examples
    batch = spec.batch_size or _suitable_batch(spec, chosen, runtime)
    changes: dict[str, Any] = {"batch_size": batch, "model": chosen.defaults.name or spec.model}
    if not chosen.has_own_batch:
        size = "image_size" if examples.channels else "sequence_length"
        changes |= {size: examples.size, "classes": examples.classes, "dataset": chosen.dataset}
    if len(spec.pixel_mean) not in (0, 1, examples.channels):
        raise UsageError(
            f"--pixel-mean needs one number, or one for each of {examples.channels} channels."
        )
    if spec.has_servers:
        changes["servers"] = spec.server_count
    if spec.trains and spec.learning_rate is None:
        # Small batches give noisy gradients, which a full rate would blow up.
        gentler = min(1, batch * spec.worker_count * spec.accumulate / 32)
        own = RULES[spec.optimizer].default_rate
        changes["learning_rate"] = own or chosen.defaults.learning_rate * gentler
    return dataclasses.replace(spec, **changes)


def _suitable_batch(spec: TrainSpec, chosen: Chosen, runtime: Runtime) -> int:
    defaults = chosen.defaults
    if runtime.gpu:
        bytes_each = 2 if spec.precision in ("bf16", "fp16") else 4
        batch = defaults.gpu_batch * min(1, runtime.gpu.memory / LARGE_GPU_MEMORY) * 2 / bytes_each
    else:
        batch = min(defaults.cpu_batch * max(1, (spec.threads or 1) / 4), defaults.gpu_batch)
    batch /= max(1, chosen.examples.size / defaults.examples.size) ** 2
    return int(2 ** max(0, math.floor(math.log2(batch))))


def _check_batch_norm(graph: Graph, spec: TrainSpec) -> None:
    for layer in graph.layers if spec.trains and spec.batch_size == 1 else []:
        if layer.kind == "batch_norm" and math.prod(layer.shape[:-1]) == 1:
            raise UsageError(f"{layer.name} would see one value per channel. Raise --batch-size.")
