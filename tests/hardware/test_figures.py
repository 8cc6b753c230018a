"""The parts that run in a worker, here without one."""

import time

import pytest
import torch

from trainmark.accelerators.cuda import Gpu
from trainmark.benchmarks.hardware import gemm, transfers
from trainmark.benchmarks.hardware.figures import Figures, Task
from trainmark.benchmarks.peaks import Peaks
from trainmark.core.events import Block, Measurement, of_type
from trainmark.core.reporter import Reporter
from trainmark.spec import make_spec
from trainmark.timing.communicator import SINGLE_PROCESS
from trainmark.timing.stopping import LoopOptions

CARD = Gpu("H100", "GPU-a", 80, 9)


def figures_for(communicator=SINGLE_PROCESS):
    events, options = [], LoopOptions(steps=3, warmup=1, block_seconds=0)
    report = Reporter(events.append, rank=communicator.rank)
    return Figures("GB", options, report, communicator), events


def test_checks_and_warm_up_are_not_timed_and_only_the_headline_has_blocks(monkeypatch):
    now, lengths = [0.0], iter([50, 1, 2, 5] * 2)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def take(seconds):
        now[0] += seconds

    figures, events = figures_for()
    task = Task(lambda: take(next(lengths)), lambda: None, lambda: take(100), 10)
    assert [figures.add(name, task).rate for name in ("first", "second")] == [30 / 8] * 2
    assert [block.seconds for block in of_type(Block, events)] == [50, 1, 2, 5]
    found = {each.name: each.value for each in of_type(Measurement, events)}
    spread = [found[f"second_{each}"] for each in ("min", "max", "mean", "median", "stddev")]
    assert spread == pytest.approx([2, 10, 17 / 3, 5, 3.29983], rel=1e-5)
    with pytest.raises(FloatingPointError, match="third: wrong"):
        figures.add("third", Task(lambda: take(1), lambda: None, lambda: "wrong", 1))


def test_transfers_are_checked_and_measured_at_once_and_alone(on_ranks):
    route = transfers.Route("host_to_device", transfers.HOST, transfers.HOST)
    task = transfers.transfer(route, 4096, 3)
    task.step()
    assert task.check() is None
    assert task.check(), "the last copy must not pass for the next"
    within = transfers.transfer(route._replace(name=transfers.WITHIN), 4096, 3)
    assert (task.work_per_step, within.work_per_step) == (4096 * 3 / 1e9, 4096 * 6 / 1e9)

    def work(communicator):
        (figures, events), own, steps = (
            figures_for(communicator),
            transfers.transfer(route, 64, 1),
            [],
        )
        counted = own._replace(step=lambda: steps.append(own.step()))
        transfers.at_once_and_alone("link", counted, figures, communicator)
        return len(steps), {each.name for each in of_type(Measurement, events)}

    (steps, names), (others, _) = on_ranks(2, work)
    assert steps == others == 2 * 4
    assert {"link", "link_stddev", "link_rank_0", "link_rank_1"} <= names


@pytest.mark.parametrize(
    ("precision", "onednn"),
    [(each, False) for each in ("fp64", "fp32", "bf16", "fp16")] + [("fp32", True)],
)
def test_a_product_is_checked(precision, onednn):
    task = gemm.product(64, precision, "cpu", 1, onednn)
    task.step()
    assert task.check() is None
    assert task.check()


def test_tf32_cannot_pass_for_fp32(monkeypatch):
    real = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: real(a.half().float(), b, out=out))
    for precision, passes in (("fp32", False), ("tf32", True)):
        task = gemm.product(64, precision, "cpu", 1)
        task.step()
        assert (task.check() is None) == passes


def peaks_of(gpu=None, communicator=SINGLE_PROCESS, threads=2, devices=1, **options):
    spec = make_spec("train", options)
    return Peaks(spec, communicator, gpu=gpu, devices=devices, threads=threads)


def test_a_peak_serves_only_what_reached_it(monkeypatch, peak_cache):
    for rate in (100.0, 40.0):
        peaks_of().save_peak("matmul-fp32", [rate])
    peaks_of(CARD).save_peak("matmul-fp32", [500.0])
    assert peaks_of().of_job("matmul-fp32") == 100
    assert peaks_of(CARD, threads=8).of_job("matmul-fp32") == 500
    assert peaks_of(CARD).of_job("matmul-tf32") is None
    others = [{"threads": 1}, {"gpu": CARD._replace(uuid="b")}, {"gpu": CARD._replace(memory=10)}]
    assert [peaks_of(**each).of_job("matmul-fp32") for each in others] == [None] * 3
    elsewhere = {"platform.node": lambda: "other", "os.sched_getaffinity": lambda _: {999}}
    for name, function in elsewhere.items():
        with monkeypatch.context() as patch:
            patch.setattr(name, function)
            assert peaks_of().of_job("matmul-fp32") is None
    for file in peak_cache.iterdir():
        file.write_text("{")
    assert peaks_of().of_job("matmul-fp32") is None


def test_a_jobs_peak_needs_every_device(on_ranks, monkeypatch):
    def on_cards(communicator):
        return peaks_of(
            CARD._replace(uuid=f"GPU-{communicator.rank}"), communicator, devices=communicator.size
        )

    on_ranks(2, lambda communicator: on_cards(communicator).save_peak("copy", [3.0, 4.0]))
    assert on_ranks(2, lambda communicator: on_cards(communicator).of_job("copy")) == [7, 7]
    assert on_ranks(3, lambda communicator: on_cards(communicator).of_job("copy")) == [None] * 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0,GPU-1")
    assert peaks_of(CARD._replace(uuid="GPU-0"), framework="jax", devices=2).of_job("copy") == 7

    peaks_of(threads=2).save_peak("copy", [10.0])  # CPU ranks share the host's
    assert on_ranks(2, lambda t: peaks_of(None, t, threads=1, devices=2).of_job("copy")) == [10, 10]
