"""trainmark's PyTorch presets against a plain eager loop on torchvision's models."""

import argparse
from functools import partial

from harness import alternate, baseline, ours, print_header, print_row

BATCH = 16
# Our --model, torchvision's name, and the timed steps.
CASES = [("resnet50", "resnet50", 4), ("torchvision:mobilenet_v2", "mobilenet_v2", 10)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_header("Model", "Plain images/s", "Ours", "Ratio", "Plain peak", "Ours", "Ratio")
    for model, name, steps in CASES:
        options = {"batch_size": BATCH, "steps": steps, "warmup": 2, "device": "cpu"}
        contenders = {
            "plain": partial(
                baseline, "pytorch", name, BATCH, steps, environment={"CUDA_VISIBLE_DEVICES": ""}
            ),
            "ours": partial(ours, model=model, **options),
        }
        (plain, plain_peak), (rate, peak) = alternate(contenders, rounds).values()
        memory = f"{plain_peak / 2**30:.2f} GiB", f"{peak / 2**30:.2f} GiB"
        speeds = f"{plain:.2f}", f"{rate:.2f}", f"{rate / plain:.2f}x"
        print_row(model, *speeds, *memory, f"{peak / plain_peak:.2f}x")
