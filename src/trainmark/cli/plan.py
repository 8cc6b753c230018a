"""`trainmark plan`."""

import dataclasses
from typing import Any

from trainmark.cli.common import Json, add_flags, print_json
from trainmark.core.result import Options
from trainmark.report.progress import show_progress
from trainmark.report.text import console, number, plural, print_line, size, table
from trainmark.runner.estimate import estimate_step
from trainmark.spec.estimate import CardOptions, StepEstimate
from trainmark.spec.options import options_of
from trainmark.spec.train import TrainSpec

_SHOWN_OPTIONS = (
    *("model", "layers", "lora", "batch_size", "sequence_length", "accumulate", "precision"),
    *("optimizer", "devices", "hosts_count", "strategy", "tensor_parallel"),
    "activation_checkpointing",
)


def command(*, json: Json = False, **options: Any) -> None:
    """Estimate a run's memory, FLOPs and communication, without a GPU."""
    with show_progress() as listener:
        spec, found = estimate_step(options, listener)
    if json:
        fields = {key: getattr(found, key) for key in StepEstimate.__annotations__}
        print_json({key: spec[key] for key in _SHOWN_OPTIONS} | fields)
    else:
        _print(spec, found)


def _flops(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{number(count / 1000**power, 4)} {' kMGTP'[power].strip()}FLOPs"


def _print(spec: Options, found: StepEstimate) -> None:
    out, devices = console(), spec["devices"] * spec["hosts_count"]
    parts = [
        spec.model,
        spec["layers"] and f"cut to {plural(spec['layers'], 'layer')}",
        spec["lora"] and f"LoRA of rank {spec['lora']}",
        spec.precision,
        f"batch {spec.batch_size:,}",
        spec["sequence_length"] and f"sequence length {spec['sequence_length']:,}",
        f"on {devices} × {found.device_name or 'GPU'}",
        devices > 1 and spec["strategy"],
        spec["tensor_parallel"] > 1 and f"tensor parallel over {spec['tensor_parallel']}",
    ]
    print_line(out, ", ".join(str(part) for part in parts if part), "bold")
    names = ("Weights", "Gradients", "Optimizer state", "Activations and buffers", "Peak total")
    sizes = zip(names, map(size, dataclasses.astuple(found.memory)), strict=True)
    out.print()
    out.print(table(["", "Each device"], [[*row] for row in sizes], right=("Each device",)))
    out.print()
    room = f"the {size(found.usable_memory)} that tensors can use of {size(found.device_memory)}"
    verdict = f"It fits in {room}." if found.fits else f"It does not fit in {room}."
    print_line(out, verdict, "bold green" if found.fits else "bold red")
    trained = f", {found.trainable_parameters:,} of them trained" if spec["lora"] else ""
    flops = [
        found.flops_per_token and f"{_flops(found.flops_per_token)} per token",
        found.flops_per_step and f"{_flops(found.flops_per_step)} per step",
    ]
    largest = {None: "unknown for this model; try other values of --batch-size", 0: "none"}
    for name, text in {
        "Largest batch": largest.get(found.largest_batch_size, number(found.largest_batch_size)),
        "Parameters": f"{found.parameters:,}{trained}",
        "FLOPs": "; ".join(each for each in flops if each) or "unknown",
        "Communication": devices > 1
        and f"each device sends {size(found.bytes_exchanged)} per step",
    }.items():
        if text:
            print_line(out, text, lead=f"  {name:<15}")


add_flags(command, [*options_of(CardOptions), *TrainSpec.offered_options()])
