"""`trainmark plan`, against arithmetic and against real steps."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from in_process import job_for, peak_of_tensors, train
from support import cli

from trainmark.benchmarks.train import fitting
from trainmark.benchmarks.train.estimate import Device, estimate, largest_batch
from trainmark.core.events import ignore_event
from trainmark.core.reporter import Reporter
from trainmark.spec.estimate import MemoryParts
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

CPU = Device("CPU", 2**36, None)


@pytest.fixture(autouse=True)
def no_process_group():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def planned(device=CPU, searches_up=False, **options):
    spec = TrainSpec(**options)
    plan = dataclasses.replace(Plan.for_spec(spec), devices=spec.devices or 1)
    return estimate(spec, plan, device, Reporter(ignore_event), searches_up=searches_up)


@pytest.mark.slow
def test_llama_8b_on_eight_cards():
    flags = "--model llama3_8b --devices 8 --strategy sharded --gpu-model H100 --json"
    done = cli("plan", *flags.split(), "--sequence-length", 8192)
    found, count = json.loads(done.stdout), 8_030_261_248
    assert (found["parameters"], found["flops_per_token"]) == (count, 57_914_449_920)
    parts = [found["memory"][name] for name in ("weights", "gradients", "optimizer")]
    assert parts == pytest.approx([count / 2, count / 2, count], rel=1e-6)
    assert (found["fits"], found["batch_size"], found["precision"]) == (True, 1, "bf16")
    # Two gathers in bf16, but for the weights outside the blocks, and one scatter in fp32.
    outside = 2 * 128_256 * 4096 + 4096
    assert found["bytes_exchanged"] == pytest.approx((8 * count - 2 * outside) * 7 / 8)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "llama_tiny"},
        {"model": "llama_tiny", "activation_checkpointing": "full", "accumulate": 2},
        {"model": "llama_tiny", "lora": 8, "precision": "bf16", "batch_size": 2},
        {"model": "qwen3_moe", "sequence_length": 256},
        {"model": "llama_tiny", "classes": 50_000, "sequence_length": 8},
        {"model": "resnet20", "batch_size": 16},
    ],
)
def test_the_total_is_a_real_steps(hub, options):
    options = options | {"model": hub.get(options["model"], options["model"])}
    real = peak_of_tensors(lambda: train(job_for(**options), steps=2))
    assert planned(**options).memory.total == pytest.approx(real, rel=0.1)


def test_tensor_parallel_ranks_hold_a_share_and_all_reduce_each_half_block():
    options = {"model": "llama_tiny", "devices": 4, "tensor_parallel": 2, "strategy": "sharded"}
    assert planned(**options).memory.weights == pytest.approx(656_000, rel=0.01)
    alone = planned(**options | {"devices": 2, "strategy": "allreduce"})
    # In each direction: twice for each of two blocks, and once for the vocabulary.
    assert alone.bytes_exchanged == pytest.approx(10 * 8 * 128 * 128 * 4, rel=0.01)
    assert planned(model="llama_tiny", devices=4).bytes_exchanged == 4 * 656_000 * 2 * 3 / 4


def test_the_largest_batch_fits_and_the_next_does_not():
    card = Device("Small", 2**27, (8, 0))
    largest = planned(card, model="llama_tiny", searches_up=True).largest_batch_size
    fits = [planned(card, model="llama_tiny", batch_size=largest + n).fits for n in (0, 1)]
    assert fits == [True, False]
    assert planned(Device("Tiny", 2**23, (8, 0)), model="llama_tiny").largest_batch_size == 0


@pytest.mark.parametrize("seed", range(200))
def test_the_search_finds_the_largest_batch(seed):
    rng = np.random.default_rng(seed)
    lines, start = rng.integers(1, [5000, 200], (3, 2)), int(rng.integers(1, 300))
    usable, limit = int(rng.integers(1000, 30_000)), int(rng.choice([start, 1000]))

    def memory(batch):
        total = int(1000 + max(lines @ [1, batch]))
        return MemoryParts(
            weights=1000, gradients=0, optimizer=0, activations=total - 1000, total=total
        )

    fitting_batches = [size for size in range(1, limit + 1) if memory(size).total <= usable]
    assert largest_batch(memory, start, usable, limit) == max(fitting_batches, default=0)


def test_running_out_of_gpu_memory_says_what_would_fit(monkeypatch):
    card = type("Card", (), {"name": "Small", "total_memory": 2**27, "major": 8, "minor": 0})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    spec = TrainSpec(model="llama_tiny")
    with (
        pytest.raises(MemoryError, match=r"--batch-size \d+ should fit. CUDA out of memory"),
        fitting.saying_what_fits(spec, Plan.for_spec(spec), lambda: 512),
    ):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
