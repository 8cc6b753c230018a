"""What a host or a container is sent: trainmark, and the packages that its agent needs.

All come from the launcher, so that the other end needs neither pip nor the internet.
"""

import functools
import hashlib
import importlib.metadata
import io
import os
import re
import shlex
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from trainmark.agent.protocol import NO_PYTHON, NO_PYTHON_STATUS
from trainmark.core.paths import cache_dir
from trainmark.machine.packages import UV_VARIABLE, build_once, run_uv

PACKAGE = Path(__file__).parents[1]

_PYTHONS = ["python3", "python", *(f"python3.{minor}" for minor in range(15, 9, -1))]
_SCRIPT = """{{
for python in {pythons}; do
  if "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 10))' </dev/null 2>/dev/null
  then
    export TRAINMARK_BOOTSTRAP={source}
    exec "$python" -c 'import os, sys; sys.path[:] = filter(None, sys.path)
exec(os.environ.pop("TRAINMARK_BOOTSTRAP")); bootstrap()'
  fi
done
echo '{message}' >&2
exit {status}
}}"""


class Platform(NamedTuple):
    system: str
    machine: str
    glibc: str | None

    def runs(self, tag: str) -> bool:
        """Whether a wheel with this tag works here, in any Python."""
        _, abi, platform = tag.split("-")
        found = re.fullmatch(rf"manylinux_2_(\d+)_{re.escape(self.machine)}", platform)
        is_new_enough = found and self.glibc and int(found[1]) <= int(self.glibc.split(".")[1])
        return abi in ("abi3", "none") and (platform == "any" or bool(is_new_enough))

    @property
    def for_uv(self) -> str:
        machine = self.machine.replace("arm64", "aarch64")
        if self.system == "darwin":
            return f"{machine}-apple-darwin"
        if not self.glibc:
            return f"{machine}-unknown-linux-musl"
        return f"{machine}-manylinux_2_{28 if int(self.glibc.split('.')[1]) >= 28 else 17}"


def bootstrap_script(python: str | None) -> str:
    """For `sh` to read. On its standard input, no login shell can get at the quotes."""
    parts = ("core/paths.py", "agent/protocol.py", "agent/bootstrap.py")
    source = "\n".join((PACKAGE / part).read_text("utf-8") for part in parts)
    pythons = list(_PYTHONS)
    if python:
        home = '"$HOME"' if python.startswith("~/") else ""
        given = home + shlex.quote(python[bool(home) :])
        pythons += [f"{given}/bin/python", given]
    return _SCRIPT.format(
        pythons=" ".join(pythons),
        source=shlex.quote(source),
        message=NO_PYTHON,
        status=NO_PYTHON_STATUS,
    )


def bundles_for(platform: Platform, with_uv: bool) -> dict[str, Callable[[], bytes]]:
    """Ways to get zip archives, by names that change with their content. trainmark is first."""
    name, code = _code()
    bundles: dict[str, Callable[[], bytes]] = {name: functools.partial(_zipped, code)}
    for package in ["psutil", "nvidia-ml-py", *["uv"] * with_uv]:
        name = f"{package}-{importlib.metadata.version(package)}-{platform.for_uv}"
        bundles[name] = functools.partial(_package, package, name, platform)
    return bundles


@functools.cache
def _code() -> tuple[str, dict[str, bytes]]:
    files = {f"trainmark/{name}": file.read_bytes() for name, file in _files_in(PACKAGE).items()}
    return f"trainmark-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}", files


def _files_in(folder: Path) -> dict[str, Path]:
    files = (
        Path(at, n) for at, _, names in os.walk(folder) if "__pycache__" not in at for n in names
    )
    return {str(file.relative_to(folder)): file for file in sorted(files)}


def _package(package: str, name: str, platform: Platform) -> bytes:
    folder = cache_dir() / "bundles" / name

    def build() -> None:
        folder.mkdir()
        files = _own_copy(package, platform) or _fetched(package, platform, folder / "fetched")
        archive = _zipped({name: file.read_bytes() for name, file in files.items()})
        (folder / "bundle.zip").write_bytes(archive)

    build_once(folder, build)
    return (folder / "bundle.zip").read_bytes()


def _own_copy(package: str, platform: Platform) -> dict[str, Path]:
    installed = importlib.metadata.distribution(package)
    tags = re.findall(r"^Tag: (\S+)", installed.read_text("WHEEL") or "", re.M)
    if not any(map(platform.runs, tags)):
        return {}
    return {
        f"bin/{file.name}" if file.parts[0] == ".." else str(file): Path(file.locate())
        for file in installed.files or []
        if file.suffix != ".pyc"
    }


def _fetched(package: str, platform: Platform, folder: Path) -> dict[str, Path]:
    import uv

    os.environ[UV_VARIABLE] = uv.find_uv_bin()
    run_uv(
        f"fetch {package} for {platform.for_uv}",
        *("pip", "install", "--target", folder, "--only-binary", ":all:"),
        *("--python", sys.executable, "--python-platform", platform.for_uv),
        f"{package}=={importlib.metadata.version(package)}",
    )
    return _files_in(folder)


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
        for name, content in files.items():
            out.writestr(name, content)
    return buffer.getvalue()
