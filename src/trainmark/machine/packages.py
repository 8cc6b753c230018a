"""Light packages that the measured environment lacks, kept in a private folder beside it."""

import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trainmark.core.errors import UsageError
from trainmark.core.files import lock
from trainmark.core.paths import cache_dir
from trainmark.core.secrets import without_credentials

T = TypeVar("T")

UV_VARIABLE = "TRAINMARK_UV"

PACKAGES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "google": "protobuf",
    "google.protobuf": "protobuf",
    "google_crc32c": "google-crc32c",
    "numba": "numba",
    "safetensors": "safetensors",
    "simplejpeg": "simplejpeg",
}


def with_missing_packages(call: Callable[[], T]) -> T:
    """Call, and if that needs one of our packages that is missing, supply it and call again."""
    while True:
        try:
            return call()
        except ModuleNotFoundError as error:
            folder = error.name in PACKAGES and str(_install(PACKAGES[error.name]))
            if not folder or folder in sys.path:
                raise
            sys.path.append(folder)  # last, so that it shadows nothing
            importlib.invalidate_caches()


def build_once(folder: Path, build: Callable[[], None]) -> None:
    """Fill a cache folder, unless that is done. One that a kill cut short is built again."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with lock(Path(f"{folder}.lock")):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            build()
            (folder / ".complete").touch()


def run_uv(purpose: str, *arguments: str | Path) -> None:
    done = subprocess.run(
        [os.environ[UV_VARIABLE], "--quiet", "--color=never", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise UsageError(f"Could not {purpose}:\n{without_credentials(done.stderr.strip())}")


def _install(package: str) -> Path:
    import numpy

    series = ".".join(numpy.__version__.split(".")[:2])
    folder = cache_dir() / "packages" / f"{sysconfig.get_config_var('SOABI')}-np{series}" / package

    def build() -> None:
        options = ["--python", sys.executable, "--target", str(folder), "--only-binary", ":all:"]
        run_uv(f"fetch {package}", "pip", "install", *options, package, f"numpy=={series}.*")
        for only_a_constraint in folder.glob("numpy*"):
            shutil.rmtree(only_a_constraint)

    build_once(folder, build)
    return folder
