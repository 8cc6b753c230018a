"""Runs held back on purpose: what advice each gets, and what following that advice gains.

    python perf/diagnosis.py IMAGES

Without IMAGES, a folder of images is generated.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import alternate, print_header, print_row

import trainmark
from trainmark.data import make_dataset

ROUNDS, SECONDS = 3, 3


def run(advice_given, **options):
    """The rate over all the time, pauses for checkpoints included."""
    with tempfile.TemporaryDirectory() as store:
        saving = {"checkpoint_dir": Path(store, "saved")} if "checkpoint_every" in options else {}
        result = trainmark.run(results=store, quiet=True, max_time=SECONDS, **options, **saving)
    assert result.status == "ok", result.error
    advice_given.append(result.diagnosis.advice or "")
    return [result.value("throughput") * (1 - result.diagnosis.time["checkpoints"])]


def compare(title, options, flag, change):
    advice_given = []
    contenders = {
        title: partial(run, advice_given, **options),
        flag: partial(run, [], **options | change),
    }
    before, after = (medians[0] for medians in alternate(contenders, ROUNDS).values())
    right = f"{sum(flag in advice for advice in advice_given)} of {ROUNDS}"
    figures = f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}x"
    print_row(title, max(advice_given, key=len), right, *figures)


def main(image_dir):
    small = {"model": "trivial", "dataset": "cifar10", "batch_size": 32}
    starved = {"model": "trivial", "data": image_dir, "image_size": 64, "batch_size": 32}
    print_header("Run", "Its advice", "Advice given", "Images/s", "Following it", "Gain")
    compare(
        "Starved: one thread loads, one computes",
        starved | {"threads": 1, "loader_threads": 1},
        "--cache",
        {"cache": True},
    )
    compare("Starved: default threads", starved, "--cache", {"cache": True})
    compare("Two ranks", small | {"devices": 2}, "--accumulate 4", {"accumulate": 4})
    saving = small | {"threads": 1, "checkpoint_every": 10}
    compare("A save every 10 steps", saving, "--checkpoint-every", {"checkpoint_every": 100})
    advice_given = []
    (rate,) = alternate({"clean": partial(run, advice_given, model="lenet")}, ROUNDS)["clean"]
    print_row("Clean", "None", f"{advice_given.count('')} of {ROUNDS}", f"{rate:,.0f}", "-", "-")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINMARK_CACHE"] = scratch
        folder = Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "image_dir")
        if not sys.argv[1:]:
            make_dataset(folder, format="folder", images=1000, validation_images=0, classes=10)
        main(folder)
