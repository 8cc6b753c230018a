"""Will it fit? A worker's part in `trainmark plan`, which `fitting.py` also starts."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from trainmark.accelerators.datasheets import find_card
from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.fitting import power_of_two_below
from trainmark.benchmarks.train.job import Job, prepare
from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.core.serialization import from_json
from trainmark.frameworks.runtime import start_runtime
from trainmark.machine.limits import usable_memory
from trainmark.models import Graph
from trainmark.spec import make_spec
from trainmark.spec.estimate import EstimateSpec, MemoryParts, StepEstimate
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.train import BATCH_SIZES, TrainSpec

# The rest goes to the CUDA context, NCCL's buffers and the allocator's fragments.
USABLE_SHARE = 0.9
_MODERN_GPU = (9, 0)


@dataclasses.dataclass(frozen=True)
class Device:
    name: str | None
    memory: int
    capability: tuple[int, int] | None  # None for a CPU


def run(spec: EstimateSpec, plan: Plan, report: Reporter) -> None:
    training = TrainSpec.from_options(spec.training)
    assert training.devices != "all"
    devices = int(training.devices or len(training.gpus) or 1)
    if spec.gpu_model:
        card = find_card(spec.gpu_model)
        device = Device(card.name, spec.gpu_bytes or card.memory, card.compute_capability)
    elif spec.gpu_bytes:
        device = Device(None, spec.gpu_bytes, _MODERN_GPU)
    elif gpu := start_runtime(spec, plan, report).gpu:
        import torch

        device = Device(gpu.name, gpu.memory, torch.cuda.get_device_capability())
    else:
        device = Device("CPU", usable_memory() // devices, None)
    tokenizer = plan.paths.tokenizer or Paths.of(training).tokenizer
    paths = dataclasses.replace(plan.paths, data=training.data, tokenizer=tokenizer)
    own = dataclasses.replace(Plan.for_spec(training), devices=devices, paths=paths)
    report.emit(estimate(training, own, device, report))


def estimate(
    spec: TrainSpec, plan: Plan, device: Device, report: Reporter, *, searches_up: bool = True
) -> StepEstimate:
    from trainmark.frameworks.torch.tracing import TracingRuntime

    usable = int(USABLE_SHARE * device.memory)
    with contextlib.ExitStack() as stack, Resolution(spec, plan, report) as resolved:
        runtime = TracingRuntime(spec, plan, device.capability, stack)
        gpu_memory = device.memory if device.capability else None
        job = prepare(
            spec, plan, resolved, report, runtime.communicator, traced=(runtime, gpu_memory)
        )

        @cache
        def trace(batch: int) -> tuple[MemoryParts, int]:
            report.progress(f"Tracing a step at batch {batch:,}")
            return runtime.step_memory(job.trainer, *_fake_batch(job, batch))

        batch, largest = job.config.batch_size, None
        try:
            trace(batch)
            if not job.example_batch or job.model.axes.axes:  # type: ignore[union-attr]
                limit = int(BATCH_SIZES.at_most or 0) if searches_up else batch
                largest = largest_batch(lambda size: trace(size)[0], batch, usable, limit)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"{spec.model} cannot be traced without values, so its memory is not known: "
                f"{type(error).__name__}: {cause}"
            ) from None
        if job.fits_default_batch and gpu_memory and largest is not None and largest < batch:
            resolved.add(batch_size=(batch := power_of_two_below(largest)))
        memory, sent = trace(batch)
        per_token, per_sample = _flops(job)
        counts = job.trainer.parameter_counts()  # type: ignore[attr-defined]
    samples = batch * job.config.data_parallel_size * spec.accumulate
    return StepEstimate(
        memory=memory,
        device_name=device.name,
        device_memory=device.memory,
        usable_memory=usable,
        fits=memory.total <= usable,
        largest_batch_size=largest,
        parameters=counts[0],
        trainable_parameters=counts[1],
        flops_per_token=per_token,
        flops_per_step=per_sample and per_sample * samples,
        bytes_exchanged=sent,
    )


def largest_batch(memory: Callable[[int], MemoryParts], start: int, usable: int, limit: int) -> int:
    """Memory is close to linear in the batch, so a few guesses along that line find it."""
    first = memory(start)
    if first.weights + first.gradients + first.optimizer > usable:
        return 0
    fits, too_large, batch = 0, limit + 1, start
    before = 0, first.total - first.activations
    while True:
        total = memory(batch).total
        fits, too_large = (batch, too_large) if total <= usable else (fits, batch)
        if too_large - fits == 1:
            return fits
        slope = (total - before[1]) / (batch - before[0])
        guess = batch + (usable - total) / slope if slope > 0 else 2 * batch if fits == batch else 0
        before, batch = (batch, total), min(max(int(guess), fits + 1), too_large - 1)


def _fake_batch(job: Job, count: int) -> tuple[Any, Any]:
    import torch

    trainer: Any = job.trainer
    size, channels = job.examples.size, job.examples.channels
    if job.example_batch:
        trainer.config = dataclasses.replace(trainer.config, batch_size=count)
        return trainer.example_batch()  # type: ignore[no-any-return]
    labels = torch.zeros((count,) if channels else (count, size), dtype=torch.long)
    if channels:
        return torch.empty(count, channels, size, size, memory_format=trainer.layout), labels
    return labels.clone(), labels


def _flops(job: Job) -> tuple[int | None, int | None]:
    """For a token, and for a sample."""
    trains, model = job.spec.trains, job.model
    if work := job.token_work:
        flops = work.forward_flops + trains * work.backward_flops
        return flops, flops * job.examples.size
    if isinstance(model, Graph):
        return None, model.flops + trains * model.backward_flops
    batch = job.config.batch_size
    try:
        flops = sum(job.trainer.count_flops(*_fake_batch(job, batch))) // batch  # type: ignore[attr-defined]
    except ValueError:  # PyTorch has no formula for one of its operators
        return None, None
    return flops // job.examples.size if job.config.language_model else None, flops


def main() -> None:
    request = json.load(sys.stdin)
    spec, plan = make_spec("train", request["options"]), from_json(Plan, request["plan"])
    assert isinstance(spec, TrainSpec)
    name, memory, capability = request["device"]
    device, report = Device(name, memory, tuple(capability)), Reporter(lambda event: None)
    print(json.dumps(estimate(spec, plan, device, report, searches_up=False).largest_batch_size))
