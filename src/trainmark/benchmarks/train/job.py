"""Resolve every automatic choice of a training run, and build its trainer."""

import dataclasses
import hashlib
import importlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainmark.accelerators.cuda import Gpu
from trainmark.benchmarks.reading import cut_text, open_split, report_dataset
from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train import fitting, language
from trainmark.benchmarks.train.models import ResolvedModel, choose_model, refuse_unused_options
from trainmark.core import pauses
from trainmark.core.errors import UsageError
from trainmark.core.events import Block, Facts
from trainmark.core.reporter import Reporter
from trainmark.core.result import ModelInfo, Settings
from trainmark.data import Dataset
from trainmark.data.text.corpus import TextDataset
from trainmark.frameworks.runtime import Runtime, start_runtime
from trainmark.machine.limits import usable_cores
from trainmark.machine.packages import with_missing_packages
from trainmark.models import Graph
from trainmark.models.graph import TokenWork
from trainmark.models.hub import HubModel
from trainmark.models.registry import InputShape
from trainmark.spec.plan import Plan
from trainmark.spec.tf_cnn import TfCnnSpec
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS, Communicator
from trainmark.timing.meter import COMPILE
from trainmark.training.config import TrainConfig
from trainmark.training.optimizers import OPTIMIZERS
from trainmark.training.trainer import Trainer

if TYPE_CHECKING:
    from trainmark.frameworks.torch.user_models import UserModel
    from trainmark.training.checkpoints import CheckpointFolder

LARGE_GPU_MEMORY = 38 * 2**30


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: "Graph | HubModel | UserModel"
    trainer: Trainer
    communicator: Communicator
    examples: InputShape
    data: Dataset | None
    gpu: Gpu | None
    learning_rate: float  # the base rate; 0 without training
    loader_threads: int | None
    example_batch: Any = None  # a user's own inputs and targets, on the device
    example_tokens: int | None = None  # in a language model's, on all ranks and without padding

    @property
    def spec(self) -> TrainSpec:
        return self.config.spec

    @property
    def unit(self) -> str:
        if self.example_batch:
            return "samples" if self.example_tokens is None else "tokens"
        return "images" if self.examples.channels else "tokens"

    @property
    def work_per_batch(self) -> int:
        if self.example_tokens and not self.data:
            return self.example_tokens
        return self.config.global_batch * (self.examples.size if self.unit == "tokens" else 1)

    @property
    def own_batch(self) -> int:
        """This process's share of a batch: one device's, or all of them outside PyTorch."""
        return self.config.global_batch // self.data_ranks

    @property
    def data_ranks(self) -> int:
        """How many shares of a batch there are: ranks that split layers read the same one."""
        return self.communicator.size // self.spec.tensor_parallel

    @property
    def data_rank(self) -> int:
        return self.communicator.rank // self.spec.tensor_parallel

    @property
    def fits_default_batch(self) -> bool:
        return _fits_default_batch(self.config) and not self.example_batch

    @property
    def token_work(self) -> TokenWork | None:
        is_graph = isinstance(self.model, Graph) and self.model.reads_tokens
        return self.trainer.token_work or (self.model.token_work if is_graph else None)  # type: ignore[union-attr]


def prepare(
    spec: TrainSpec,
    plan: Plan,
    resolved: Resolution,
    report: Reporter,
    communicator: Communicator = SINGLE_PROCESS,
    *,
    dropout: bool = True,
    traced: tuple[Runtime, int | None] | None = None,
) -> Job:
    """`traced` has a runtime on fake tensors, and the memory of the GPU that it stands for."""
    data = None
    if spec.data:
        data = open_split(spec, plan, spec.split or ("val" if spec.eval else "train"), report)
    if data and data.channels:
        report_dataset(plan, data, resolved, report)
    runtime, gpu_memory = traced or (start_runtime(spec, plan, report, communicator), None)
    config = TrainConfig(
        spec=spec,
        plan=plan,
        device=runtime.device,
        threads=runtime.threads(),
        precision=runtime.choose_precision(spec.precision),
        layout=runtime.choose_layout(spec),
        loss=spec.loss if isinstance(spec, TfCnnSpec) else "cross_entropy",
    )
    loader_threads = spec.loader_threads
    if data and data.channels and not loader_threads:
        loader_threads = config.threads if communicator.size > 1 else usable_cores()
    resolved.add(loader_threads=loader_threads, **_compute_options(config))

    report.progress(f"Building {spec.model}")
    chosen = choose_model(spec, plan, data)
    refuse_unused_options(spec, chosen)
    model = chosen.model
    config = dataclasses.replace(
        config,
        compile=runtime.choose_compile(spec, report, chosen.has_blocks),
        language_model=isinstance(model, Graph | HubModel) and model.reads_tokens,
    )
    if user_model := chosen.user_model:
        # A trial may run out of memory.
        resolved.add(batch_size=spec.batch_size or user_model.built_for)
        user_model.adapt(config)
        config, chosen = _probe(config, chosen, data, resolved, report)
        runtime.choose_precision(config.precision)  # the module may have brought its own
    if not chosen.examples.channels:
        language.refuse_accuracy_options(spec)
    if isinstance(data, TextDataset):
        data = cut_text(spec, plan, data, chosen.examples.size, resolved, report)
        chosen = chosen._replace(examples=chosen.examples._replace(per_epoch=data.size))
    # Building this Spec refuses the options of any other optimizer.
    dataclasses.replace(spec, optimizer=config.optimizer)  # type: ignore[arg-type]
    if not chosen.has_own_batch:
        gpu_memory = runtime.gpu.memory if runtime.gpu else gpu_memory
        batch_size = spec.batch_size or _default_batch(config, chosen, gpu_memory)
        if runtime.gpu and _fits_default_batch(config):
            report.progress("Finding a batch size that fits")
            fits = communicator.rank == 0 and fitting.largest_batch(spec, plan, batch_size)
            if (fits := communicator.exchange(fits)[0]) is not None:
                batch_size = fitting.power_of_two_below(fits)
        config = dataclasses.replace(config, batch_size=batch_size)
    learning_rate = _learning_rate(config, chosen)
    resolved.add(learning_rate=learning_rate, **_compute_options(config))
    resolved.add(**_model_options(config, chosen))
    if len(spec.pixel_mean) not in (0, 1, channels := chosen.examples.channels):
        raise UsageError(f"--pixel-mean needs one number, or one for each of {channels} channels.")
    terms = {"the count of examples": data and data.size, "the model": model.fingerprint}
    resolved.require_agreement(runtime.gpu, communicator, dict(terms))

    if isinstance(model, Graph):
        model = model if dropout else model.without_dropout()
        _check_batch_norm(model, config)
    tokens = language.count_example_tokens(user_model, config, communicator) if user_model else None
    trainer: Any = runtime.trainer(config, model)
    example_batch = trainer.example_batch() if chosen.has_own_batch else None
    job = Job(
        config=config,
        model=model,
        trainer=trainer,
        communicator=communicator,
        examples=chosen.examples,
        data=data,
        gpu=runtime.gpu,
        learning_rate=learning_rate or 0.0,
        loader_threads=loader_threads,
        example_batch=example_batch,
        example_tokens=tokens,
    )
    _report_model(job, chosen, report)
    return job


def _compute_options(config: TrainConfig) -> dict[str, Any]:
    keys = ("device", "threads", "precision", "layout", "compile", "optimizer")
    return {key: getattr(config, key) for key in keys}


def _model_options(config: TrainConfig, chosen: ResolvedModel) -> dict[str, Any]:
    examples = chosen.examples
    options: dict[str, Any] = {"batch_size": config.batch_size}
    if chosen.defaults.name:
        options["model"] = chosen.defaults.name
    if not chosen.has_own_batch:
        size = "image_size" if examples.channels else "sequence_length"
        options |= {size: examples.size, "classes": examples.classes, "dataset": chosen.dataset}
    elif chosen.user_model and chosen.user_model.tokens:
        options["sequence_length"] = examples.size
        if config.spec.data and chosen.passed & {"classes", "num_classes"}:
            options["classes"] = config.spec.classes or examples.classes
    if config.spec.has_servers:
        options["servers"] = config.server_count
    return options


def _probe(
    config: TrainConfig,
    chosen: ResolvedModel,
    data: Dataset | None,
    resolved: Resolution,
    report: Reporter,
) -> tuple[TrainConfig, ResolvedModel]:
    from trainmark.frameworks.torch.probing import probe

    spec, model, start = config.spec, chosen.user_model, pauses.clock()
    assert model
    try:
        config = probe(model, config, chosen.examples, report)
    finally:
        if model.axes:
            resolved.add(batch_size=spec.batch_size or model.axes.size)
    report.emit(Block(phase=COMPILE, steps=0, work=0, seconds=pauses.clock() - start))
    if model.batch and (own := language.shape_of_own_batch(model, spec, data, chosen.passed)):
        return config, chosen._replace(examples=own)
    classes = model.classes or spec.classes
    if spec.classes not in (None, classes) and not chosen.passed & {"classes", "num_classes"}:
        raise UsageError(
            f"--classes has no effect on {spec.model}: it has {classes} outputs, and its "
            "function has no `classes` parameter."
        )
    if data and classes and classes < data.classes:
        raise UsageError(f"{spec.model} has {classes} outputs for {data.classes} classes.")
    examples = chosen.examples._replace(classes=classes or chosen.examples.classes)
    return config, chosen._replace(examples=examples)


def _report_parameters(job: Job, report: Reporter) -> None:
    trainer: Any = job.trainer
    if job.spec.lora or isinstance(job.model, HubModel):
        count, trained = trainer.parameter_counts()
    else:
        count = trained = job.model.parameter_count
    report.metric("parameters", count, "parameters")
    if job.spec.lora:
        report.metric("trainable_parameters", trained, "parameters")


def _report_model(job: Job, chosen: ResolvedModel, report: Reporter) -> None:
    _report_parameters(job, report)
    model, count, (size, channels, *_) = job.model, job.config.batch_size, job.examples
    shapes = {"images": [count, channels, size, size]} if channels else {"tokens": [count, size]}
    in_nats = job.config.loss == "cross_entropy"
    loss = "cross-entropy" if in_nats else "mean of the output"
    if isinstance(model, HubModel) and model.task == "sequence_to_sequence":
        shapes = {"encoder tokens": [count, size // 2], "decoder tokens": [count, size // 2]}
    elif not isinstance(model, Graph | HubModel):
        shapes = model.input_shapes(count) if job.example_batch else shapes
        if model.objective:
            loss, in_nats = model.objective.description, model.objective.in_nats
    info = ModelInfo(input_shapes=shapes, loss=loss if job.spec.trains else None)
    if chosen.architecture:
        info = info.merged({"architecture": chosen.architecture})
    facts = Facts(
        settings=Settings.of(job.trainer.settings),
        model=info,
        loss_unit="nats" if in_nats else "unitless",
    )
    report.emit(facts)


def _learning_rate(config: TrainConfig, chosen: ResolvedModel) -> float | None:
    spec = config.spec
    if not spec.trains or spec.learning_rate is not None:
        return spec.learning_rate
    if config.optimizer in ("adam", "adamw") and chosen.defaults.adam_rate:
        return chosen.defaults.adam_rate
    # Small batches give noisy gradients, which a full rate would blow up.
    factor = min(1, config.global_batch * spec.accumulate / 32)
    return OPTIMIZERS[config.optimizer].default_lr or chosen.defaults.learning_rate * factor


def _default_batch(config: TrainConfig, chosen: ResolvedModel, gpu_memory: int | None) -> int:
    defaults = chosen.defaults
    if gpu_memory:
        bytes_each = 2 if config.precision in ("bf16", "fp16", "fp8") else 4
        batch = defaults.gpu_batch * min(1, gpu_memory / LARGE_GPU_MEMORY) * 2 / bytes_each
    else:
        batch = min(defaults.cpu_batch * max(1, config.threads / 4), defaults.gpu_batch)
    batch /= max(1, chosen.examples.size / defaults.examples.size) ** 2
    return fitting.power_of_two_below(batch)


def _fits_default_batch(config: TrainConfig) -> bool:
    """Whether a traced step lowers the default batch to what the GPU holds."""
    spec = config.spec
    is_open = config.language_model and not spec.batch_size
    return is_open and spec.framework == "torch" and not spec.has_servers


def _check_batch_norm(graph: Graph, config: TrainConfig) -> None:
    for layer in graph.layers if config.spec.trains and config.batch_size == 1 else []:
        if layer.kind == "batch_norm" and math.prod(layer.shape[:-1]) == 1:
            raise UsageError(f"{layer.name} would see one value per channel. Raise --batch-size.")


def checkpoint_folder(job: Job) -> "CheckpointFolder":
    """safetensors is imported only for a run that has checkpoints."""
    with_missing_packages(lambda: importlib.import_module("safetensors"))
    from trainmark.training.checkpoints import CheckpointFolder, Header

    spec, path, (size, channels, classes, _) = job.spec, job.config.plan.paths, job.examples
    assert path.checkpoint_dir
    form = "/tensorflow" if spec.epsilon_placement != "torch" else ""
    text = job.data if isinstance(job.data, TextDataset) else None
    traits = [f"sequence length {size}", f"vocabulary {classes}"]
    if channels:
        traits = [f"size {size}", f"{channels} channels", f"{classes} classes"]
    traits += [f"--{key} {value}" for key in ("layers", "lora") if (value := getattr(spec, key))]
    ours = Header(
        model=f"{spec.model} ({', '.join(traits)})",
        fingerprint=job.model.fingerprint + (f"-lora{spec.lora}" if spec.lora else ""),
        optimizer="none" if spec.forward_only else job.config.optimizer + form,
        seed=spec.seed,
        batch_size=job.config.global_batch,
        class_names=_class_names_digest(job.data),
        tokenizer=text.tokenizer.digest if text and text.tokenizer else None,
    )
    former = getattr(job.model, "sharded_fingerprint", None)
    return CheckpointFolder(path.checkpoint_dir, ours, former)


def _class_names_digest(data: Dataset | None) -> str | None:
    """Only an image folder numbers its classes by their names."""
    if not (data and data.format == "folder" and data.class_names):
        return None
    return hashlib.sha256(ascii(data.class_names).encode()).hexdigest()[:16]
