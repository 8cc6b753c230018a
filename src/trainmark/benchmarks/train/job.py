"""Resolve every automatic choice of a training run, and build its trainer."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainmark.benchmarks.ranks import agree_and_report
from trainmark.benchmarks.reading import open_split, with_data_resolved
from trainmark.benchmarks.train.models import Chosen, choose_model
from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.specs.train import TrainSpec
from trainmark.data import Dataset
from trainmark.frameworks.runtime import Runtime, start_runtime
from trainmark.machine.cuda_driver import Gpu
from trainmark.machine.limits import usable_cores
from trainmark.models import Graph
from trainmark.models.registry import Examples
from trainmark.timing.team import SOLO, Team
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
    team: Team
    examples: Examples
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
        return self.spec.global_batch // self.team.size


def prepare(spec: TrainSpec, report: Reporter, team: Team = SOLO, *, dropout: bool = True) -> Job:
    data = None
    if spec.data:
        data = open_split(spec, spec.split or ("val" if spec.eval else "train"), report)
        spec = with_data_resolved(spec, data, report)
    runtime, spec = start_runtime(spec, report, team)
    if data and not spec.loader_threads:
        spec = dataclasses.replace(
            spec, loader_threads=spec.threads if team.size > 1 else usable_cores()
        )
    spec = dataclasses.replace(spec, precision=runtime.choose_precision(spec.precision))
    asked_layout, spec = spec.layout, runtime.resolve(spec, report)
    report.progress(f"Building {spec.model}")
    chosen = choose_model(spec, data)
    spec = _with_model_resolved(spec, chosen, runtime)
    terms = {"the count of examples": data and data.size, "the model": chosen.model.fingerprint}
    agree_and_report(spec, runtime.gpu, report, team, **terms)
    if isinstance(chosen.model, Graph):
        graph = chosen.model if dropout else chosen.model.without_dropout()
        _check_batch_norm(graph, spec)
        job = Job(
            spec, graph, runtime.trainer(spec, graph), team, chosen.examples, data, runtime.gpu
        )
        report.metric("flops_per_sample", graph.flops, "FLOPs")
    else:
        job = _user_job(spec, runtime, chosen.model, chosen.examples, data, report)
        if job.spec.layout != spec.layout:
            problem = f"{spec.model} calls .view() in a way that rules out channels_last"
            if asked_layout != "auto":
                raise UsageError(f"{problem}. Use .reshape() there.")
            report.note(f"{problem}; with .reshape() it may run faster.")
    report.metric("parameters", job.model.parameter_count, "parameters")
    report.emit("facts", spec=job.spec.to_record(), settings=job.trainer.settings)
    return job


def _with_model_resolved(spec: TrainSpec, chosen: Chosen, runtime: Runtime) -> TrainSpec:
    examples, example_size = chosen.examples, getattr(chosen.model, "example_size", None)
    batch = spec.batch_size or example_size or _suitable_batch(spec, chosen, runtime)
    changes: dict[str, Any] = {"batch_size": batch, "model": chosen.defaults.name or spec.model}
    if example_size is None:
        size = "image_size" if examples.channels else "sequence_length"
        changes |= {size: examples.size, "classes": examples.classes, "dataset": chosen.dataset}
    elif spec.data or spec.train_accuracy:
        raise UsageError(f"{spec.model} has its own batch, so no --data or --train-accuracy.")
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


def _user_job(
    spec: TrainSpec,
    runtime: Runtime,
    model: "UserModel",
    examples: Examples,
    data: Dataset | None,
    report: Reporter,
) -> Job:
    from trainmark.frameworks.torch.user_models import UserTrainer, probe

    spec = probe(model, spec, examples, report)
    if data and spec.classes and spec.classes < data.classes:
        raise UsageError(f"{spec.model} has {spec.classes} outputs for {data.classes} classes.")
    examples = examples._replace(classes=spec.classes or examples.classes)
    trainer = UserTrainer(spec, runtime.team, model)
    example_batch = trainer.example_batch() if model.example_size else None
    return Job(spec, model, trainer, runtime.team, examples, data, runtime.gpu, example_batch)
