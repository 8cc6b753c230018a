"""Training time lost to one save of ResNet-50, against `torch.save` of the same state."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from harness import alternate, print_header, print_row

import trainmark
from trainmark.machine.limits import usable_cores

PERIOD, SAVES = 5, 5


def ours(mode, threads=None):
    """The pause, and that plus what the steps after a save lose to its writer."""
    with tempfile.TemporaryDirectory() as folder:
        result = trainmark.run(
            model="resnet50",
            batch_size=1,
            threads=threads,
            warmup=PERIOD - 1,
            steps=PERIOD * SAVES,
            checkpoint_dir=folder,
            checkpoint_every=PERIOD,
            checkpoint_mode=mode,
            checkpoint_keep=1,
            results=folder,
            quiet=True,
        )
        events = map(json.loads, Path(folder, result.id, "events.jsonl").read_text().splitlines())
        laps = [lap / 1e9 for event in events for lap in event.get("step_ns", [])][PERIOD:]
    undisturbed = statistics.median(laps[PERIOD - 1 :: PERIOD])
    pause = result.value("checkpoint_stall_time")
    return pause, pause + (statistics.mean(laps) - undisturbed) * PERIOD


def torch_save():
    model = torchvision.models.resnet50()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model(torch.zeros(2, 3, 64, 64)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        for index in range(SAVES):
            torch.save(state, Path(folder, f"{index}.pt"))
        pause = (time.perf_counter() - start) / SAVES
    return pause, pause


if __name__ == "__main__":
    contenders = {
        "torch.save": torch_save,
        "blocking": lambda: ours("blocking"),
        "background": lambda: ours("background"),
        "background, with a spare core": lambda: ours("background", max(1, usable_cores() - 1)),
    }
    medians = alternate(contenders, rounds=3)
    print_header("Save", "Pause", "Over torch.save", "With the slowed steps after it")
    for name, (pause, lost) in medians.items():
        ratio = pause / medians["torch.save"][0]
        print_row(name, f"{pause * 1000:.0f} ms", f"{ratio:.2f}x", f"{lost * 1000:.0f} ms")
