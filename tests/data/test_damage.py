"""Seeded damage gives a message, or else what the files really hold."""

import contextlib
import gzip
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from faults.mutation import mutated

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset
from trainmark.data.records.codec import encode_example

CASES = 80


def survivors(file, **options):
    """The data sets that open, after each kind of damage to the file."""
    good, rng, refusals = file.read_bytes(), random.Random(0), 0
    for _ in range(CASES):
        file.write_bytes(mutated(good, rng))
        try:
            yield open_dataset(file.parent, **options)
        except UsageError:
            refusals += 1
    assert refusals


def test_records_keep_their_own_labels(write):
    records = (encode_example(b"%d" % label * 700, label) for label in (3, 1, 2, 4))
    for dataset in survivors(write("train-0-of-1", b"".join(records)), skip_bad=True):
        for index, label in enumerate(dataset.labels + dataset.label_offset):
            with contextlib.suppress(ValueError):
                assert dataset.read(index)[0] == b"%d" % label * 700


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx(digits, pack):
    file = digits / "train-labels-idx1-ubyte"
    file.write_bytes(pack(file.read_bytes()))
    for dataset in survivors(file):
        assert (dataset.size, dataset.labels.max() < 10) == (10, True)
        assert pack is bytes or dataset.labels.tolist() == list(range(10))  # gzip has a checksum


@pytest.mark.parametrize("protocol", [2, 5])
def test_cifar_pickles(write, protocol):
    batch = {"labels": [7, 2], "data": np.full((2, 3072), 65, np.uint8), "names": ["1.png"] * 999}
    for dataset in survivors(write("test_batch", pickle.dumps(batch, protocol)), split="test"):
        assert dataset.images.shape == (len(dataset.labels), 32, 32, 3)


def test_a_pickle_cannot_ask_for_memory(write):
    folder = write("test_batch", b"\x80\x02}r\xff\xff\xff\x00.").parent
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="test_batch is damaged"):
            open_dataset(folder, "test")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
