"""What trainmark itself costs: the timing loop, the training features when off, and start-up."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import print_header, print_row

from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.job import prepare
from trainmark.benchmarks.train.steps import Steps, synthetic_batches_on_device
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.clocks import HostClock
from trainmark.timing.loop import Check, Workload, run_loop
from trainmark.timing.stopping import LoopOptions
from trainmark.training.schedule import make_schedule
from trainmark.training.state import TrainState

ROUNDS = 9


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def loop_cost(report, steps=200_000):
    """Seconds a step, with events and the meter, around a step that does nothing."""
    idle = Workload(step=lambda: None, wait=lambda: None, check=Check, work_per_step=1)
    plan = LoopOptions(steps=steps, warmup=0)
    return (
        statistics.median(seconds(lambda: run_loop(idle, plan, report)) for _ in range(ROUNDS))
        / steps
    )


def engine_over_bare_loop(report, steps=40):
    """Our whole step, with every feature off, over a bare PyTorch loop on the same module."""
    import torch

    plan = Plan.for_spec(spec := TrainSpec(model="lenet", device="cpu"))
    job = prepare(spec, plan, Resolution(spec, plan, report), report)
    schedule = make_schedule(job.spec, job.learning_rate, 1, 1)
    workload = Steps(
        job, synthetic_batches_on_device(job), schedule, TrainState(), HostClock()
    ).workload()
    module, feed = job.trainer.module, synthetic_batches_on_device(job)
    optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9, fused=True)

    def bare():
        for _ in range(steps):
            inputs, labels, _ = next(feed)
            torch.nn.functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    def engine():
        run_loop(workload, LoopOptions(steps=steps, warmup=0), report)

    return statistics.median(seconds(engine) / seconds(bare) for _ in range(ROUNDS))


def command_time(*arguments):
    command = [Path(sys.executable).with_name("trainmark"), *arguments]
    times = [
        seconds(lambda: subprocess.run(command, capture_output=True, check=True))
        for _ in range(ROUNDS)
    ]
    return statistics.median(times)


if __name__ == "__main__":
    print_header("Measure", "Median")
    print_row("`trainmark --help`", f"{command_time('--help'):.2f} s")
    print_row("`trainmark run --help`", f"{command_time('run', '--help'):.2f} s")
    with Path(os.devnull).open("w") as nowhere:
        report = Reporter(EventWriter(nowhere))
        print_row("The timing loop, a step", f"{loop_cost(report) * 1e6:.2f} µs")
        print_row("lenet's step over a bare loop's", f"{engine_over_bare_loop(report):.3f}x")
