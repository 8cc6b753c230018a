"""Order, sharding, resuming and the life of the threads."""

import os
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmark.core.errors import UsageError
from trainmark.data import Pipeline, PipelineOptions, open_dataset


@pytest.fixture(params=["image_set", "digits"])
def dataset(request):
    return open_dataset(request.getfixturevalue(request.param))


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name == "trainmark-data"}


def test_each_epoch_is_a_new_shuffle_in_full_batches(dataset, pipeline):
    batches = list(pipeline(dataset, training=True, epochs=3))
    assert {len(batch.labels) for batch in batches} == {4}
    assert len(batches) == -(-3 * dataset.size // 4)
    epochs = np.concatenate([batch.labels for batch in batches])[: 3 * dataset.size].reshape(3, -1)
    assert_array_equal(np.sort(epochs), [range(dataset.size)] * 3)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_a_batch_may_be_larger_than_the_data_set(dataset, pipeline):
    images, labels = next(pipeline(dataset, training=True, batch_size=3 * dataset.size))
    assert_array_equal(np.bincount(labels), [3] * dataset.size)
    assert (images.dtype, labels.dtype, images.flags.c_contiguous) == (np.uint8, np.int64, True)


@pytest.mark.parametrize("seed", range(6))
def test_ranks_threads_and_resuming_change_nothing(dataset, pipeline, seed):
    generator = np.random.default_rng(seed)
    size, ranks, threads, prefetch, start = generator.integers([1, 1, 1, 0, 0], 6).tolist()
    common = {"training": True, "distortions": True, "seed": seed}
    alone = islice(pipeline(dataset, batch_size=size * ranks, **common), start, start + 3)
    common |= {"threads": threads, "prefetch": prefetch, "start": start, "ranks": ranks}
    shards = [pipeline(dataset, batch_size=size, rank=rank, **common) for rank in range(ranks)]
    for expected in alone:
        images, labels = zip(*map(next, shards), strict=True)
        assert_array_equal(np.concatenate(images), expected.images)
        assert_array_equal(np.concatenate(labels), expected.labels)


def test_seeds_differ_and_a_late_start_replays_nothing(dataset, pipeline):
    one, other = (next(pipeline(dataset, training=True, seed=n, start=10**12)) for n in (1, 2))
    assert not np.array_equal(one.images, other.images)


@pytest.mark.parametrize(("size", "ranks"), [(4, 1), (3, 2), (1, 13), (50, 3)])
def test_evaluation_serves_each_example_once(dataset, pipeline, size, ranks):
    shards = [pipeline(dataset, batch_size=size, rank=rank, ranks=ranks) for rank in range(ranks)]
    batches = [batch for shard in shards for batch in shard]
    assert all(len(images) == len(labels) > 0 for images, labels in batches)
    assert sorted(label for batch in batches for label in batch.labels) == [*range(dataset.size)]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_are_written_once_into_the_given_arrays(dataset, pipeline, prefetch):
    given = []

    def allocate(shape):
        given.append(np.zeros(shape, np.uint8))
        return given[-1]

    batches = pipeline(dataset, training=True, allocate=allocate, prefetch=prefetch)
    first = next(batches).images
    kept = first.copy()
    assert len(list(islice(batches, 5))) == 5
    assert first is given[0]
    assert_array_equal(first, kept)
    assert len(given) <= 6 + prefetch


def test_stats_count_what_was_delivered(image_set, pipeline):
    batches = pipeline(open_dataset(image_set), training=True, batch_size=11, cold=True)
    next(batches), next(batches)
    stats = batches.stats()
    assert (stats.examples, stats.passes, stats.skipped, stats.cache_bytes) == (22, 2.0, 0, None)
    assert stats.bytes_read == 2 * sum(file.stat().st_size for file in image_set.rglob("*.jpg"))


def test_cold_evicts_just_the_data_set(image_set, pipeline, write, monkeypatch):
    write("image_set/c00/notes.txt", b"")
    evicted = []
    monkeypatch.setattr("os.posix_fadvise", lambda file, *_: evicted.append(os.fstat(file).st_ino))
    pipeline(open_dataset(image_set), cold=True)
    assert sorted(evicted) == sorted(file.stat().st_ino for file in image_set.rglob("*.jpg"))


def test_closing_or_dropping_a_pipeline_ends_its_threads(image_set):
    before = loader_threads()
    options = PipelineOptions(batch_size=4, image_size=32, training=True, threads=3)
    with Pipeline(open_dataset(image_set), options) as batches:
        assert len(loader_threads() - before) == 3
    assert list(batches) == []
    next(Pipeline(open_dataset(image_set), options))
    assert loader_threads() <= before


def test_an_open_pipeline_lets_the_process_end_and_arrays_load_no_decoder(image_set, digits):
    script = """
import sys
from trainmark.data import *
def start(path, side):
    options = PipelineOptions(batch_size=64, image_size=side, training=True, threads=2)
    return Pipeline(open_dataset(path), options)
next(start(sys.argv[1], 28))
print({"cv2", "simplejpeg", "PIL", "google.protobuf", "google_crc32c"} & set(sys.modules))
left_open = start(sys.argv[2], 224)
"""
    command = [sys.executable, "-c", script, digits, image_set]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "set()\n", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"rank": 1}, "rank"),
        ({"resize": "bilinar"}, "bilinear"),
        ({"epochs": 2}, "training only"),
        ({"image_size": 224}, "28 pixels"),
        ({"cold": True}, "held in memory"),
    ],
)
def test_options_that_cannot_be_met_are_refused(digits, pipeline, options, message):
    with pytest.raises(UsageError, match=message):
        pipeline(open_dataset(digits), **options)
