"""Our tf_cnn_benchmarks against the original, with the same flags, on a CPU.

The original needs `tf-keras` beside TensorFlow, in this interpreter or on PYTHONPATH.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from harness import alternate, print_header, print_row

# The batch size, the timed steps, and any other flags.
CASES = {
    "trivial": (32, 200, []),
    "lenet": (32, 100, []),
    "resnet20": (128, 8, ["--data_name=cifar10"]),
    "alexnet": (32, 3, []),
    "googlenet": (16, 3, []),
    "resnet50": (16, 2, []),
    "inception3": (8, 2, []),
    "vgg11": (8, 2, []),
    "resnet50 forward-only": (16, 4, ["--forward_only"]),
}
COMMON = ["--device=cpu", "--local_parameter_device=cpu", "--data_format=NHWC"]


def total(command, store):
    environment = os.environ | {"TF_USE_LEGACY_KERAS": "1", "TRAINMARK_RESULTS": store}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [float(re.search(r"total images/sec: (\S+)", done.stdout)[1])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="the path of the original's tf_cnn_benchmarks.py")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    arguments = parser.parse_args()
    print_header("Model", "Batch", "Original", "On PyTorch", "Ratio", "On TensorFlow", "Ratio")
    ratios = []
    for case in arguments.cases:
        batch, steps, more = CASES[case]
        flags = [*COMMON, f"--model={case.split()[0]}", f"--batch_size={batch}", *more]
        flags += [f"--num_batches={steps}", f"--num_warmup_batches={max(2, steps // 10)}"]
        programs = {"original": [arguments.original]}
        programs |= {
            n: ["-m", "trainmark.tf_cnn", f"--framework={n}"] for n in ("torch", "tensorflow")
        }
        with tempfile.TemporaryDirectory() as store:
            contenders = {
                name: partial(total, each + flags, store) for name, each in programs.items()
            }
            (original,), *ours = alternate(contenders, arguments.rounds).values()
        ratios.append([rate / original for (rate,) in ours])
        cells = [cell for (rate,) in ours for cell in (f"{rate:,.2f}", f"{rate / original:.2f}x")]
        print_row(case, batch, f"{original:,.2f}", *cells)
    means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True)]
    print_row("Geometric mean", "", "", "", means[0], "", means[1])
