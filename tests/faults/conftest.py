import contextlib
import errno
import os
import subprocess

import pytest
from support import TINY, run_ok


class Disk:
    """A real file system of 4 MiB."""

    def __init__(self, path):
        self.path = path

    def fill(self, spare=0):
        filler = self.path / "filler"
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError) as full:  # noqa: PT011, PT012
            while True:
                file.write(bytes(2**16))
        assert full.value.errno == errno.ENOSPC
        os.truncate(filler, filler.stat().st_size - spare)

    def make_read_only(self):
        """Which binds root too, as permissions do not."""
        subprocess.run(["mount", "-o", "remount,ro", self.path], check=True)

    def files(self):
        found = (file for file in self.path.rglob("*") if file.is_file() and file.name != "filler")
        return {file: content for file in found if (content := file.read_bytes())}


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    with contextlib.suppress(FileNotFoundError):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", path], check=False)
    if not path.is_mount():
        pytest.skip("needs the right to mount a tmpfs")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture(scope="session")
def good_store(tmp_path_factory):
    """It holds one real run. Copy it before changing it."""
    store = tmp_path_factory.mktemp("good")
    run_ok(results=store, steps=20, warmup=2, **TINY)
    return store


@pytest.fixture
def gates(tmp_path):
    (tmp_path / "gates.yaml").write_text("gates:\n- {metric: throughput, min: 0.001}\n")
    return tmp_path / "gates.yaml"
