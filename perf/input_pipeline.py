"""Compare trainmark's input pipeline with DataLoader and tf.data on real images.

    python perf/input_pipeline.py IMAGES_DIR [--million]

IMAGES_DIR has a folder of JPEG files for each class. Every loader does a random resized crop to
224 and a flip, from the page cache, in one endless pass (no peer pays for restarting an epoch).
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

from trainmark.data import Pipeline, PipelineOptions, open_dataset
from trainmark.data.dataset import ImageDataset

BATCH, SIDE = 64, 224
IMAGENET_FILES, IMAGENET_CLASSES = 1_281_167, 1000
CORES = len(os.sched_getaffinity(0))

Batches = Generator[Any, None, None]


def ours(source: str, cached: bool, scratch: Path, workers: int) -> Batches:
    cache = scratch / "cache" if cached else None
    options = PipelineOptions(
        batch_size=BATCH, image_size=SIDE, training=True, threads=workers, cache=cache
    )
    with Pipeline(open_dataset(scratch / source), options) as pipeline:
        yield from pipeline


def data_loader(kind: str, scratch: Path, workers: int) -> Batches:
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
    read = datasets.folder.default_loader
    if kind == "tensors":  # torchvision's own advice for speed: no Pillow, uint8 throughout
        read = partial(io.decode_image, mode="RGB")
    else:
        steps.append(v2.PILToTensor())
    if kind == "float":
        steps.append(v2.ToDtype(torch.float32, scale=True))
    images = datasets.ImageFolder(scratch / "folder", v2.Compose(steps), loader=read)
    sampler = torch.utils.data.RandomSampler(images, num_samples=10**9)
    yield from torch.utils.data.DataLoader(images, BATCH, sampler=sampler, num_workers=workers)


def tf_data(scratch: Path, workers: int) -> Batches:
    import tensorflow as tf

    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def prepare(record: Any) -> Any:
        example = tf.io.parse_single_example(record, features)
        jpeg = example["image/encoded"]
        # TensorFlow's usual sampler. Its crops are smaller on average than the other loaders'.
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(jpeg),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(jpeg, tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.image.resize(tf.image.random_flip_left_right(image), (SIDE, SIDE))
        return image, example["image/class/label"]

    shards = sorted(map(str, (scratch / "records").iterdir()))
    records = tf.data.TFRecordDataset(shards).repeat().shuffle(1000)
    yield from records.map(prepare, workers, deterministic=False).batch(BATCH).prefetch(2)


OURS: dict[str, Callable[[Path, int], Batches]] = {
    "trainmark, folder": partial(ours, "folder", False),
    "trainmark, TFRecords": partial(ours, "records", False),
    "trainmark, `--cache`": partial(ours, "folder", True),
}
PEERS: dict[str, Callable[[Path, int], Batches]] = {
    "DataLoader, float": partial(data_loader, "float"),
    "DataLoader, uint8": partial(data_loader, "uint8"),
    "DataLoader, uint8, `decode_image`": partial(data_loader, "tensors"),
    "tf.data, fused crop": tf_data,
}


def rate(name: str, scratch: Path, workers: int, seconds: float) -> float:
    batches = (OURS | PEERS)[name](scratch, workers)
    # DataLoader's workers each make whole batches, which so arrive in bursts: time whole bursts.
    burst = workers if name.startswith("DataLoader") else 1

    def consume(at_least: float) -> float:
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < at_least:
            count += sum(len(images) for images, _ in itertools.islice(batches, burst))
        return count / (time.perf_counter() - start)

    consume(1e-3)  # start-up
    consume(seconds / 8)  # whatever was prefetched meanwhile
    measured = consume(seconds)
    batches.close()
    return measured


def measure(name: str, scratch: str, workers: int | None, seconds: float) -> tuple[int, float]:
    """The best worker count is found in runs of its own, so that luck there is not reported."""
    if workers is None:
        counts = [CORES, CORES + 1, 2 * CORES, *([-1] if name.startswith("tf.data") else [])]
        counts += [CORES // 2] if CORES > 2 else []
        workers = max(counts, key=lambda count: rate(name, Path(scratch), count, seconds / 2))
    return workers, rate(name, Path(scratch), workers, seconds)


def first_batch(scratch: str) -> tuple[float, float]:
    start = time.perf_counter()
    batches = ours("million", False, Path(scratch), CORES)
    next(batches)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{function.__name__}{arguments} failed:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def prepare(image_dir: Path, scratch: Path) -> ImageDataset:
    from trainmark.data.records.codec import encode_example

    dataset = open_dataset(image_dir)
    if not isinstance(dataset, ImageDataset) or dataset.format != "folder":
        sys.exit(f"{image_dir} is not a folder of class folders.")
    (scratch / "folder").symlink_to(Path(dataset.name(0)).parents[1])
    (scratch / "records").mkdir()
    with (scratch / "records" / "train-00000-of-00001").open("wb") as shard:
        for index, label in enumerate(dataset.labels.tolist()):
            shard.write(encode_example(dataset.read(index)[0], label))
        shard.flush()
        os.fsync(shard.fileno())  # or the writing would go on during the first measurement
    return dataset


def link_a_million(dataset: ImageDataset, root: Path) -> None:
    for label in range(IMAGENET_CLASSES):
        folder = root / f"n{label:08d}"
        folder.mkdir(parents=True)
        first, *others = (
            f"{folder}/{folder.name}_{number}.JPEG"
            for number in range(label, IMAGENET_FILES, IMAGENET_CLASSES)
        )
        Path(first).write_bytes(dataset.read(label % dataset.size)[0])
        for other in others:
            os.link(first, other)


def compare(scratch: Path, rounds: int, seconds: float) -> None:
    order = [name for pair in itertools.zip_longest(PEERS, OURS) for name in pair if name]
    workers: dict[str, int] = {}
    rates: dict[str, list[float]] = {name: [] for name in OURS | PEERS}
    for _ in range(rounds):
        for name in order:
            arguments = (name, str(scratch), workers.get(name), seconds)
            workers[name], measured = in_fresh_process(measure, *arguments)
            rates[name].append(measured)
            print(f"{name}: {measured:,.0f} images/s", file=sys.stderr)
        order.reverse()
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"Median of {rounds} rounds on {CORES} cores, batches of {BATCH}.\n")
    print("| Loader | Workers | Images/s | Range | × " + " | × ".join(PEERS) + " |")
    print("|---" + "|--:" * (3 + len(PEERS)) + "|")
    for name, values in rates.items():
        ratios = [f"{medians[name] / medians[peer]:.2f}" if name in OURS else "" for peer in PEERS]
        count = "auto" if workers[name] < 0 else workers[name]
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"| {name} | {count} | {medians[name]:,.0f} | {spread} | {' | '.join(ratios)} |")


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[name](*arguments)))
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image_dir", type=Path, metavar="IMAGES_DIR")
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves the comparison out")
    parser.add_argument("--seconds", type=float, default=3.5, help="length of each measurement")
    parser.add_argument("--million", action="store_true", help="time 1.28 M files' first batch")
    parser.add_argument("--scratch", type=Path, help="where to put temporary files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        scratch = Path(folder).absolute()
        os.environ["TRAINMARK_CACHE"] = str(scratch / "cache")
        dataset = prepare(options.image_dir, scratch)
        if options.rounds:
            compare(scratch, options.rounds, options.seconds)
        if options.million:
            link_a_million(dataset, scratch / "million")
            seconds, peak = in_fresh_process(first_batch, str(scratch))
            print(f"\nFirst batch of {IMAGENET_FILES:,} files: {seconds:.1f} s, {peak:.0f} MiB.")


if __name__ == "__main__":
    main()
