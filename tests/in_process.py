"""Training jobs in the test's own process, or in ranks forked from a fresh one.

`python in_process.py FOLDER` trains each of the cases in FOLDER/cases.json on four ranks.
"""

import io
import json
import os
import sys
import traceback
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

    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return int(np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max())


def _rank(rank, folder):
    import torch.distributed as dist

    from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator

    # Two hosts of two devices.
    plan = Plan(device="cpu", devices=2, hosts_count=2, rendezvous="localhost:1")
    store = dist.FileStore(str(folder / "store"), 4)
    communicator = TorchCommunicator(TrainSpec(), plan, rank, store)
    for name, options in json.loads((folder / "cases.json").read_text()).items():
        job = job_for(plan, communicator, **options)
        found = {"losses": train(job)} | {k: job.trainer.export(k) for k in job.trainer.variables}
        found["held"] = sum(each.numel() for each in job.trainer.variables.values())
        if rank == 0:
            np.savez(folder / f"{name}.npz", **found)
    dist.barrier()


if __name__ == "__main__":
    import peft  # noqa: F401  (once, and not in each rank)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for rank in range(4):
        if not os.fork():
            try:
                _rank(rank, Path(sys.argv[1]))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    sys.exit(any([os.wait()[1] for _ in range(4)]))  # noqa: C419
