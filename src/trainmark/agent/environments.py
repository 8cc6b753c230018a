"""The Python that a worker runs in: ours, the user's, or a cached one that uv builds."""

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.events import Facts
from trainmark.core.paths import cache_dir
from trainmark.core.reporter import Reporter
from trainmark.core.result import Source
from trainmark.core.secrets import without_credentials
from trainmark.frameworks import FRAMEWORKS
from trainmark.machine.packages import build_once, run_uv
from trainmark.spec.base import Spec
from trainmark.spec.plan import Checkout, Plan

_VERSIONS = (
    "import sys; print(*sys.version_info[:2], flush=True); import numpy; print(numpy.__version__)"
)
_INDEX_VARIABLE = re.compile(
    r"UV_(INDEX|INDEX_URL|DEFAULT_INDEX|EXTRA_INDEX_URL|INDEX_STRATEGY|FIND_LINKS|TORCH_BACKEND"
    r"|EXCLUDE_NEWER|PRERELEASE|RESOLUTION)"
)
_TOOL_OUTPUT = re.compile(r"\..*|__pycache__|.*\.egg-info")
_BUILD_OUTPUT = re.compile(rf"{_TOOL_OUTPUT.pattern}|build|dist")


def own_uv() -> str:
    """The one that the launcher sent, or that is installed with trainmark."""
    import uv

    sent = Path(uv.__file__).parents[1] / "bin" / "uv"
    return str(sent) if sent.exists() else uv.find_uv_bin()


def worker_python(spec: Spec, plan: Plan, on_gpu: bool, report: Reporter) -> str:
    framework = FRAMEWORKS[spec.framework]
    given = _find(spec.python) if spec.python else None
    if plan.paths.requirements or (framework.python and not given):
        base = given or framework.python or sys.executable
        return cached_environment(
            base, _requirements(spec, plan.paths.requirements, on_gpu), report, plan.checkout
        )
    if given:
        _check_versions(given)
    elif plan.hosts or spec.image:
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


def _requirements(spec: Spec, asked: Sequence[str], on_gpu: bool) -> list[str]:
    framework = FRAMEWORKS[spec.framework]
    names = [re.split(r"[^\w.-]", each)[0].lower().replace("_", "-") for each in asked]
    requirements = [*asked, "numpy>=1.23", *framework.constraints]
    if not any(re.fullmatch(framework.provided_by, name) for name in names):
        requirements.append(framework.requirement["gpu" if on_gpu else "cpu"])
    library, colon, _ = (getattr(spec, "model", None) or "").partition(":")
    if colon and library in ("torchvision", "timm"):
        requirements.append(library)
    return sorted(set(requirements))


def cached_environment(
    base: str, requirements: list[str], report: Reporter, checkout: Checkout | None = None
) -> str:
    # A checkout's folder is new every time, but its commit says what it holds.
    names = [r.replace(checkout.root, checkout.commit) if checkout else r for r in requirements]
    origin = [_interpreter_state(base), _index_state(), [_source_state(r) for r in names]]
    key = hashlib.sha256(json.dumps([names, origin]).encode()).hexdigest()[:16]
    folder = cache_dir() / "environments" / key
    python = folder / "bin" / "python"

    def build() -> None:
        purpose = without_credentials(f"build an environment with {', '.join(requirements)}")
        report.progress(f"Waiting for uv to {purpose} (only once)")
        run_uv(purpose, "venv", "--no-project", "--python", base, folder)
        # uv would reuse its wheel of a project until pyproject.toml changes.
        refresh = ["--refresh"] if any(map(local_path, requirements)) else []
        run_uv(purpose, "pip", "install", *refresh, "--python", python, "--", *requirements)

    build_once(folder, build)
    if digest := _installed_source_digest(folder):
        report.emit(Facts(source=Source(packages=digest)))
    return str(python)


def _interpreter_state(base: str) -> list[object]:
    """Hosts of several kinds may share a home, and an interpreter may be upgraded in place."""
    state: list[object] = [base, platform.machine(), platform.libc_ver()]
    if os.path.isfile(base):  # noqa: PTH113 (it may be a range of versions)
        state += [os.path.realpath(base), _file_state(Path(base))]
    return state


def _index_state() -> list[object]:
    variables = sorted(item for item in os.environ.items() if _INDEX_VARIABLE.fullmatch(item[0]))
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    files = [os.environ.get("UV_CONFIG_FILE", "uv.toml"), f"{home}/uv/uv.toml", "/etc/uv/uv.toml"]
    files += [os.environ.get(name, "") for name in ("UV_CONSTRAINT", "UV_OVERRIDE")]
    texts = [Path(file).read_text(errors="replace") for file in files if os.path.isfile(file)]  # noqa: PTH113
    return [without_credentials(text) for text in [*map("=".join, variables), *texts]]


def _source_state(requirement: str) -> object:
    """What a local path or a git branch holds now."""
    if path := local_path(requirement):
        return [str(path.resolve()), [[str(f), _file_state(f)] for f in _project_files(path)]]
    found = re.search(r"git\+(\w+://[^/]*/[^@#\s]+)(?:@([^#\s]+))?", requirement)
    if not found or re.fullmatch(r"[0-9a-f]{7,64}", found[2] or ""):
        return None
    command = ["git", "ls-remote", "--", found[1], found[2] or "HEAD"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = f"Cannot tell which commit {requirement} is now; name a commit.\n{done.stderr}"
        raise UsageError(without_credentials(cause.strip()))
    return done.stdout


def local_path(requirement: str) -> Path | None:
    text = re.sub(r"^([\w.-]+(\[.*\])?\s*@\s*)?(file://)?|\[[\w,. -]*\]$", "", requirement.strip())
    is_path = "/" in text or text.startswith(".") or text.endswith((".whl", ".tar.gz", ".zip"))
    path = Path(text).expanduser()
    return path if is_path and "://" not in text and path.exists() else None


def _project_files(path: Path) -> Iterator[Path]:
    """Without what builds, runs and tools leave in it."""
    if path.is_file():
        yield path
    for folder, folders, files in os.walk(path):
        if "pyvenv.cfg" in files or ".commands" in folders:  # an environment, or a store
            folders.clear()
            continue
        ignored = _BUILD_OUTPUT if folder == str(path) else _TOOL_OUTPUT
        folders[:] = sorted(name for name in folders if not ignored.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(files))


def _file_state(file: Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        found = file.stat()
        return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return None


def _installed_source_digest(environment: Path) -> str | None:
    """Of the files that came from paths and URLs, by the hashes that the installer recorded."""
    rows = [
        row
        for origin in environment.glob("lib/*/site-packages/*.dist-info/direct_url.json")
        for row in origin.with_name("RECORD").read_text().splitlines()
        if not row.startswith("..") and ".dist-info/" not in row
    ]
    return hashlib.sha256(ascii(sorted(rows)).encode()).hexdigest()[:12] if rows else None
