"""Training jobs in the test's own process, or in ranks forked from a fresh one.

`python in_process.py FOLDER` trains each of the cases in FOLDER/cases.json on four ranks.
"""

import gc
import io
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np

from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.job import prepare
from trainmark.benchmarks.train.steps import synthetic_batches_on_device
from trainmark.core.reporter import EventWriter, Reporter
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.timing.communicator import SINGLE_PROCESS


def job_for(plan=None, communicator=SINGLE_PROCESS, **options):
    spec, report = TrainSpec(device="cpu", **options), Reporter(EventWriter(io.StringIO()))
    plan = plan or Plan.for_spec(spec)
    return prepare(spec, plan, Resolution(spec, plan, report), report, communicator)


def train(job, steps=3, lr=0.1):
    """Each step's loss over the whole job."""
    batches, losses, count = synthetic_batches_on_device(job), [], job.spec.accumulate
    for index in range(1, steps * count + 1):
        loss, _ = job.trainer.train(*next(batches)[:2], None if index % count else lr)
        losses.append(np.mean(job.communicator.exchange(loss.item())))
    return losses


def peak_of_tensors(work):
    """In bytes, by the records of PyTorch's CPU allocator."""
    import torch

    gc.collect()  # or an earlier job's tensors would be freed inside, and lower the sum
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return int(np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max())


def on_four_ranks(work, folder):
    """Call `work(plan, communicator)` on two hosts of two devices. Nothing may have run yet."""
    import torch.distributed as dist

    from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    plan = Plan(device="cpu", devices=2, hosts_count=2, rendezvous="localhost:1")

    def run(rank):
        store = dist.FileStore(str(Path(folder, "store")), 4)
        work(plan, TorchCommunicator(TrainSpec(), plan, rank, store))
        dist.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[n]) for n in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks)


def _train_cases(plan, communicator):
    for name, options in json.loads(Path(sys.argv[1], "cases.json").read_text()).items():
        job = job_for(plan, communicator, **options)
        found = {"losses": train(job)} | {k: job.trainer.export(k) for k in job.trainer.variables}
        found["held"] = sum(each.numel() for each in job.trainer.variables.values())
        if communicator.rank == 0:
            np.savez(Path(sys.argv[1], f"{name}.npz"), **found)


if __name__ == "__main__":
    import peft  # noqa: F401  (once, and not in each rank)

    on_four_ranks(_train_cases, sys.argv[1])
