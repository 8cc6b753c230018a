"""The Python that a worker runs in: ours, the user's, or a cached one that uv builds."""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.events import Reporter
from trainmark.core.paths import cache_dir
from trainmark.core.secrets import without_credentials
from trainmark.core.specs.base import Spec
from trainmark.frameworks import FRAMEWORKS
from trainmark.machine.private_packages import build_once, run_uv

_VERSIONS = (
    "import sys; print(*sys.version_info[:2], flush=True); import numpy; print(numpy.__version__)"
)


def own_uv() -> str:
    """The one that the launcher sent, or that is installed with trainmark."""
    import uv

    sent = Path(uv.__file__).parents[1] / "bin" / "uv"
    return str(sent) if sent.exists() else uv.find_uv_bin()


def worker_python(spec: Spec, on_gpu: bool, report: Reporter) -> str:
    framework = FRAMEWORKS[spec.framework]
    given = _find(spec.python) if spec.python else None
    if spec.with_ or (framework.python and not given):
        base = given or framework.python or sys.executable
        return _cached_environment(base, _requirements(spec, on_gpu), report)
    if given:
        _check_versions(given)
    elif spec.host or spec.image:
        from importlib.metadata import version  # late: a local run starts sooner without

        _check_numpy(sys.executable, version("numpy") if importlib.util.find_spec("numpy") else "")
    return given or sys.executable


def _find(python: str) -> str:
    path = Path(python).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python))  # noqa: PTH111
    if not found:
        raise UsageError(f"--python: {python} is neither an interpreter nor an environment.")
    return str(Path(found).absolute())  # following a link would leave its environment


def _check_versions(python: str) -> None:
    command = [python, "-B", "-c", _VERSIONS]
    try:
        printed = subprocess.run(
            command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True
        ).stdout
    except OSError as error:
        raise UsageError(f"--python: cannot run {python}: {error.strerror}.") from None
    found = re.search(r"^(\d+) (\d+)\n(\d+\.\d+)?", printed, re.M)
    if not found or (int(found[1]), int(found[2])) < (3, 10):
        raise UsageError(f"--python: {python} is not Python 3.10 or newer.")
    _check_numpy(python, found[3] or "")


def _check_numpy(python: str, version: str) -> None:
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < [1, 23]:
        raise UsageError(
            f"{python} lacks NumPy 1.23 or newer. Run `pip install numpy` there, name another "
            "interpreter with --python, or have an environment built, as with `--with torch`."
        )


def _requirements(spec: Spec, on_gpu: bool) -> list[str]:
    framework = FRAMEWORKS[spec.framework]
    names = [re.split(r"[^\w.-]", each)[0].lower().replace("_", "-") for each in spec.with_]
    requirements = [*spec.with_, "numpy>=1.23", *framework.constraints]
    if not any(re.fullmatch(framework.provided_by, name) for name in names):
        requirements.append(framework.requirement["gpu" if on_gpu else "cpu"])
    library, colon, _ = (getattr(spec, "model", None) or "").partition(":")
    if colon and library in ("torchvision", "timm"):
        requirements.append(library)
    return sorted(set(requirements))


def _cached_environment(base: str, requirements: list[str], report: Reporter) -> str:
    # A local wheel or project is what it holds now, not what its path held last time.
    files = [
        Path(each) for each in requirements if each.startswith((".", "/")) or each.endswith(".whl")
    ]
    local = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files if file.exists()]
    key = hashlib.sha256(json.dumps([base, requirements, local]).encode()).hexdigest()[:16]
    folder = cache_dir() / "environments" / key
    python = folder / "bin" / "python"

    def build() -> None:
        purpose = without_credentials(f"build an environment with {', '.join(requirements)}")
        report.progress(f"Waiting for uv to {purpose} (only once)")
        run_uv(purpose, "venv", "--no-project", "--python", base, folder)
        run_uv(purpose, "pip", "install", "--python", python, "--", *requirements)

    build_once(folder, build)
    return str(python)
