"""The cache of decoded images."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trainmark.core.errors import UsageError
from trainmark.data import open_dataset


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def builds(image_set, cache, pipeline):
    """Start a cached pipeline, and tell whether it had to build."""

    def builds():
        reports = []
        # Drained, so that no thread still reads the file when a test cuts it.
        list(pipeline(open_dataset(image_set), cache=cache, progress=lambda *r: reports.append(r)))
        return ("Building a cache of 0.0 MB", 11, 11) in reports

    return builds


def test_cached_batches_match_uncached_ones(image_set, cache, drain):
    dataset = open_dataset(image_set)
    assert_array_equal(drain(dataset, cache=cache, cold=True).images, drain(dataset).images)
    common = {"training": True, "epochs": 2, "image_size": 96}
    cached, plain = drain(dataset, cache=cache, **common), drain(dataset, **common)
    assert_array_equal(cached.labels, plain.labels)
    assert np.abs(cached.images.astype(int) - plain.images).mean() < 4


def test_stats_state_the_resolution_and_size(image_set, cache, pipeline):
    stats = pipeline(open_dataset(image_set), cache=cache, training=True, image_size=224).stats()
    (file,) = cache.glob("*.cache")
    assert (stats.cache_resolution, stats.cache_bytes) == (256, file.stat().st_size)


@pytest.mark.parametrize("change", ["rewritten", "renamed", "cut"])
def test_it_is_rebuilt_only_when_stale(image_set, cache, builds, change):
    assert [builds(), builds()] == [True, False]
    if change == "rewritten":
        shutil.copy(image_set / "c01/x.jpg", image_set / "c00/x.jpg")
    elif change == "renamed":
        (image_set / "c00").rename(image_set / "z")
    else:
        os.truncate(next(cache.glob("*.cache")), 100)
    assert [builds(), builds()] == [True, False]
    assert len(list(cache.glob("*.cache"))) == 1


def test_an_interrupted_build_leaves_nothing(image_set, cache, pipeline, builds):
    def interrupt(what, done, total):
        if what.startswith("Building") and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pipeline(open_dataset(image_set), cache=cache, progress=interrupt)
    assert [file.suffix for file in cache.iterdir()] == [".lock"]
    assert builds()


def test_of_several_builders_one_builds(builds):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: builds(), range(4))) == 1


def test_free_space_is_checked_first(builds, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match=r"needs .* free"):
        builds()


def test_a_skipped_image_is_never_served_from_the_cache(image_set, cache, drain):
    (image_set / "c03/x.jpg").write_bytes(b"")
    dataset = open_dataset(image_set)
    for _ in ("building", "built"):
        with pytest.raises(UsageError, match=r"c03/x\.jpg"):
            drain(dataset, cache=cache)
        assert set(drain(dataset, cache=cache, skip_bad=True).labels) == set(range(11)) - {3}
