"""Who called trainmark: a CI job or a shell. Each is named by a short token, never by the clock."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Together they name one job of a CI system. The jobs of a GitHub matrix differ only in the runner.
_CI_VARIABLES = """
    GITHUB_RUN_ID GITHUB_RUN_ATTEMPT GITHUB_JOB RUNNER_NAME RUNNER_TRACKING_ID CI_JOB_ID BUILD_TAG
    BUILDKITE_JOB_ID CIRCLE_WORKFLOW_JOB_ID CIRCLE_NODE_INDEX BUILD_BUILDID SYSTEM_JOBID
    TRAVIS_JOB_ID CODEBUILD_BUILD_ID BITBUCKET_STEP_UUID
""".split()  # noqa: SIM905
# These launchers give each task a session of its own, though the user's shell is the caller.
_TASK_VARIABLES = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_MAX_SHELL_DEPTH = 12


class Caller(NamedTuple):
    job: str  # empty outside CI and Slurm
    shell: tuple[str, ...]  # this process and its ancestors, up to the controlling shell


class _Process(NamedTuple):
    token: str
    name: str
    parent: int
    session: int


def current_caller() -> Caller:
    job = [os.environ.get(name, "") for name in _CI_VARIABLES]
    job = job if any(job) else [os.environ.get("SLURM_JOB_ID", "")]
    shell = list(dict.fromkeys(_shell_processes()))
    del shell[_MAX_SHELL_DEPTH - 1 : -1]  # the tokens must fit in a file's name
    return Caller(_token(job) if any(job) else "", tuple(shell))


def process_token() -> str:
    return next(_ancestors()).token


def ancestor_tokens() -> list[str]:
    """Of every session, the nearest first."""
    return [process.token for process in _ancestors()][1:]


def _shell_processes() -> Iterator[str]:
    session: int | None = None
    is_task = any(name in os.environ for name in _TASK_VARIABLES)
    for process in _ancestors():
        if session not in (None, process.session):
            if not is_task:
                break
            is_task = False
        yield process.token
        session = None if process.name == "sudo" else process.session
    # A background command whose parent has exited still belongs to its shell.
    if session and (leader := _read_process(session)):
        yield leader.token


def _ancestors() -> Iterator[_Process]:
    process: _Process | None = _read_process(os.getpid())
    process = process or _Process(_token(os.getpid()), "", 0, 0)  # a system without /proc
    while process:
        yield process
        process = _read_process(process.parent)


def _read_process(pid: int) -> _Process | None:
    """Not through psutil, whose start times move when the clock is set."""
    try:
        name, _, rest = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).rpartition(")")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = Path("/proc/self/ns/pid").readlink()
    except OSError:
        return None
    fields = rest.split()
    token = _token([boot, str(namespace), pid, fields[19]])  # field 19 is the start, in ticks
    return _Process(token, name.partition("(")[2], int(fields[1]), int(fields[3]))


def _token(identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]
