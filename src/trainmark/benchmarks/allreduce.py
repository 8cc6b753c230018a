"""The all-reduce benchmark."""

import dataclasses

import torch

from trainmark.benchmarks.plans import loop_options, with_time_limits
from trainmark.benchmarks.ranks import agree_and_report
from trainmark.core.events import Reporter
from trainmark.frameworks.runtime import start_runtime
from trainmark.frameworks.torch.cuda import EventClock
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator
from trainmark.frameworks.torch.distributed.flat import Flat
from trainmark.frameworks.torch.distributed.reductions import TRANSFER_TYPES, Reducer
from trainmark.models import Graph
from trainmark.models.registry import find_model
from trainmark.spec.hardware import AllReduceSpec
from trainmark.timing.clocks import HostClock
from trainmark.timing.loop import Check, Workload, run_loop

# Each step refills one element in this many. Refilling all would be timed too.
PROBE_STRIDE = 4099
# Sums stay at most 2 · this, which even bf16 holds exactly.
COUNTED_RANKS = 128


def run(spec: AllReduceSpec, report: Reporter, communicator: TorchCommunicator) -> None:
    runtime, spec = start_runtime(spec, report, communicator)
    shapes: dict[str, tuple[int, ...]]
    if spec.size:
        shapes = {"tensor": (spec.size[0] // 4,)}
    else:
        spec = dataclasses.replace(spec, model=spec.model or "resnet50")
        graph = Graph(spec.graph) if spec.graph else find_model(str(spec.model)).graph()
        shapes = {name: each.shape for name, each in graph.trainable.items()}
    spec = with_time_limits(spec)
    agree_and_report(spec, runtime.gpu, report, communicator)
    flat, reducer = Flat(shapes, communicator.device), Reducer(spec, communicator)
    own, wanted = _pattern(flat.buffer, communicator)

    flat.buffer.copy_(own)
    reducer.sum(flat.parts)
    every_sum_right = torch.equal(flat.buffer, wanted)
    flat.buffer.zero_()
    probes, own, wanted = (each[::PROBE_STRIDE] for each in (flat.buffer, own, wanted))
    own, wanted = own.clone(), wanted.clone()

    def step() -> None:
        probes.copy_(own)
        reducer.sum(flat.parts)

    def check() -> Check:
        right = every_sum_right and torch.equal(probes, wanted)
        return Check({}, None if right else f"Rank {communicator.rank} got wrong sums.")

    sent_share = TRANSFER_TYPES[spec.transfer].itemsize / 4
    factors = {
        "algorithm_bandwidth": 1,
        "bus_bandwidth": sent_share * 2 * (communicator.size - 1) / communicator.size,
    }
    report.metric("bytes", flat.buffer.nbytes, "bytes")
    report.emit("work", unit="GB", multiples=factors)
    workload = Workload(
        step=step,
        wait=torch.cuda.synchronize if runtime.gpu else lambda: None,
        check=check,
        work_per_step=flat.buffer.nbytes / 1e9,
        clock=EventClock() if runtime.gpu else HostClock(),
    )
    run_loop(workload, loop_options(spec), report, communicator=communicator)


def _pattern(
    like: torch.Tensor, communicator: TorchCommunicator
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's values, which vary by place and by rank, and their sums."""
    period = 251 * -(-communicator.size // COUNTED_RANKS)
    places, ranks = torch.arange(period), torch.arange(communicator.size)[:, None]
    takes_part = ranks // COUNTED_RANKS == places // 251
    values = (takes_part * ((places * (ranks + 2) + ranks + 1) % 251 % 3)).to(like)
    own, total = (
        each.repeat(-(-len(like) // period))[: len(like)]
        for each in (values[communicator.rank], values.sum(0))
    )
    return own, total
