"""The all-reduce benchmark."""

import torch

from trainmark.benchmarks.resolve import Resolution, RunLength
from trainmark.core.errors import UsageError
from trainmark.core.events import Work
from trainmark.core.reporter import Reporter
from trainmark.frameworks.runtime import start_runtime
from trainmark.frameworks.torch.cuda import EventClock
from trainmark.frameworks.torch.distributed.communicator import TorchCommunicator
from trainmark.frameworks.torch.distributed.reductions import TRANSFER_TYPES, Flat, Reducer
from trainmark.models import Graph
from trainmark.models.registry import find_model
from trainmark.spec.hardware import NEEDS_TWO_RANKS, AllReduceSpec
from trainmark.spec.plan import Plan
from trainmark.timing.clocks import HostClock
from trainmark.timing.loop import Check, Workload, run_loop

# Each step refills one element in this many. Refilling all would be timed too.
PROBE_STRIDE = 4099
# Sums stay at most 2 · this, which even bf16 holds exactly.
COUNTED_RANKS = 128


def run(spec: AllReduceSpec, plan: Plan, report: Reporter, communicator: TorchCommunicator) -> None:
    if communicator.size == 1:
        raise UsageError(NEEDS_TWO_RANKS)
    with Resolution(spec, plan, report) as resolved:
        runtime = start_runtime(spec, plan, report, communicator)
        length = RunLength.of(spec).with_time_limits(runtime.device)
        resolved.add(device=runtime.device, threads=runtime.threads(), **vars(length))
        shapes: dict[str, tuple[int, ...]]
        if plan.size:
            shapes = {"tensor": (plan.size // 4,)}
        else:
            model = spec.model or "resnet50"
            graph = Graph(spec.graph) if spec.graph else find_model(model).graph()
            shapes = {name: each.shape for name, each in graph.trainable.items()}
            resolved.add(model=model)
        resolved.require_agreement(runtime.gpu, communicator)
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
        return Check(error=None if right else f"Rank {communicator.rank} got wrong sums.")

    sent_share = TRANSFER_TYPES[spec.transfer].itemsize / 4
    factors = {
        "algorithm_bandwidth": 1,
        "bus_bandwidth": sent_share * 2 * (communicator.size - 1) / communicator.size,
    }
    report.metric("bytes", flat.buffer.nbytes, "bytes")
    report.emit(Work("GB", factors))
    workload = Workload(
        step=step,
        wait=torch.cuda.synchronize if runtime.gpu else lambda: None,
        check=check,
        work_per_step=flat.buffer.nbytes / 1e9,
        clock=EventClock() if runtime.gpu else HostClock(),
    )
    run_loop(workload, length.loop_options(costly_ends=True), report, communicator=communicator)


def _pattern(
    template: torch.Tensor, communicator: TorchCommunicator
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's values, which vary by place and by rank, and their sums."""
    period = 251 * -(-communicator.size // COUNTED_RANKS)
    places, ranks = torch.arange(period), torch.arange(communicator.size)[:, None]
    takes_part = ranks // COUNTED_RANKS == places // 251
    values = (takes_part * ((places * (ranks + 2) + ranks + 1) % 251 % 3)).to(template)
    own, total = (
        each.repeat(-(-len(template) // period))[: len(template)]
        for each in (values[communicator.rank], values.sum(0))
    )
    return own, total
