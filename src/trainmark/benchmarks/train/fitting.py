"""What fits the GPU that a run is on: its default batch, and advice when memory runs out."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmark.core.serialization import to_json
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec

_BOOT = Path(__file__).parents[2] / "agent" / "boot.py"


def largest_batch(spec: TrainSpec, plan: Plan, limit: int) -> int | None:
    """None if it is not known. A fake process group needs a fresh process."""
    import torch

    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    request = {
        "options": spec.to_options() | {"batch_size": limit},
        "plan": to_json(plan),
        "device": [card.name, card.total_memory, (card.major, card.minor)],
    }
    done = subprocess.run(
        [sys.executable, _BOOT, "estimate"],
        input=json.dumps(request),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def power_of_two_below(count: float) -> int:
    return int(2 ** math.floor(math.log2(max(1, count))))


@contextlib.contextmanager
def saying_what_fits(
    spec: TrainSpec, plan: Plan, batch: Callable[[], int | None]
) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        torch, size = sys.modules.get("torch"), batch()
        is_gpu_memory = torch and isinstance(error, torch.cuda.OutOfMemoryError)
        if not (is_gpu_memory and size) or (fits := largest_batch(spec, plan, size)) is None:
            raise
        advice = f"--batch-size {fits} should fit."
        if fits == size:
            advice = "This batch should fit an empty GPU, so check for other programs on it."
        elif not fits:
            advice = (
                "Not even a batch of 1 fits. `trainmark plan` shows what --strategy sharded, "
                "--activation-checkpointing, --lora, --layers or --sequence-length would save."
            )
        raise MemoryError(f"{advice} {error}") from None
