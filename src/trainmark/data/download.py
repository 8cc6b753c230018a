"""Fetch MNIST or CIFAR-10."""

import hashlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainmark.core.errors import UsageError, unknown_name
from trainmark.data.storage import Progress, ProgressCounter, on_os_error, staging

if TYPE_CHECKING:
    from trainmark.data.mirror import Mirror

_BLOCK_BYTES = 2**16
_MAX_DOWNLOAD_BYTES = 256 * 2**20


class DownloadSource(NamedTuple):
    url: str
    md5: dict[str, str]  # by file name; the sums that are published for these sets
    members: tuple[str, ...] = ()  # what to take out of the files, if they are archives


SOURCES = {
    "mnist": DownloadSource(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "cifar10": DownloadSource(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        tuple(
            f"cifar-10-batches-py/{name}"
            for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta")
        ),
    ),
}


def download_dataset(
    name: str, path: str | Path, *, mirror: str | None = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Fetch whichever files are not there yet. `mirror` is the URL of a folder that has them."""
    if name not in SOURCES:
        raise unknown_name("data set", name, SOURCES)
    source, folder = SOURCES[name], Path(path).expanduser().absolute()
    # Imported here because every training worker imports this module.
    from trainmark.data.mirror import Mirror

    origin = Mirror(source.url if mirror is None else mirror)
    downloaded = 0
    with on_os_error(f"write to {folder}"):
        for file, md5 in source.md5.items():
            target = folder / file
            if not target.exists():
                with staging(folder) as stage:
                    downloaded += _fetch(origin, stage / file, progress)
                    _verify(stage / file, md5, origin.shown(file), "Nothing was kept of it.")
            else:
                _verify(target, md5, str(target), "Delete it to download it again.")
            if source.members:
                _unpack(target, source.members)
    return {
        "name": name,
        "path": str(folder),
        "files": [*source.md5, *source.members],
        "downloaded_bytes": downloaded,
    }


def _fetch(origin: "Mirror", target: Path, progress: Progress | None) -> int:
    from http.client import HTTPException

    try:
        with origin.open(target.name) as response, target.open("wb") as file:
            total = int(response.headers.get("Content-Length") or 0)
            counter = ProgressCounter(progress, f"Downloading {target.name}", total)
            while block := response.read(_BLOCK_BYTES):
                counter.add(file.write(block))
                if max(total, file.tell()) > _MAX_DOWNLOAD_BYTES:
                    raise ValueError("it is far larger than the real file")
            if file.tell() < total:
                raise ValueError("the connection closed early")
            return file.tell()
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(
            f"Cannot download {origin.shown(target.name)}: {origin.masked(str(error))}. "
            "--mirror names another source."
        ) from None  # a traceback would show the cause unmasked


def _verify(path: Path, expected: str, origin: str, advice: str) -> None:
    state = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            state.update(block)
    if (found := state.hexdigest()) != expected:
        raise UsageError(f"The checksum of {origin} is {found}, not {expected}. {advice}")


def _unpack(archive: Path, members: tuple[str, ...]) -> None:
    """Copy out the expected plain files only, so that the archive chooses no path."""
    import tarfile

    folder = archive.parent / Path(members[0]).parent
    with staging(folder) as stage, tarfile.open(archive) as tar:
        missing = set(members)
        for member in tar:
            if member.name in missing and member.isfile() and (content := tar.extractfile(member)):
                with (stage / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(content, file)
                missing.remove(member.name)
        if missing:
            raise UsageError(f"{archive} lacks {min(missing)}.")
