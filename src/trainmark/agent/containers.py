"""An agent's containers, which are removed however the agent ends."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainmark.agent.child import wants_gpu
from trainmark.core import secrets
from trainmark.core.errors import RunError, UsageError
from trainmark.core.events import Facts
from trainmark.core.paths import cache_dir
from trainmark.core.reporter import Reporter
from trainmark.core.result import Machine, Software
from trainmark.core.secrets import without_credentials
from trainmark.spec.base import Spec

# It outlives even a killed agent, whose death ends its input. Then the engine may still be
# creating the container, so it looks twice.
_REMOVER = """exec 3<&0
remove() { for name in "$1" "$1-probe"; do "$0" rm --force --volumes "$name" >/dev/null; done; }
(read -r _ <&3 || { remove "$1"; sleep 2; }; remove "$1") &"""
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SSH_CONNECTION")
_STDERR_CHARACTERS = 1500


class Mount(NamedTuple):
    path: str  # the same inside and outside
    writable: bool

    @property
    def flag(self) -> str:
        fields = ["type=bind", f"source={os.path.realpath(self.path)}", f"target={self.path}"]
        # Both engines read it as CSV.
        csv.writer(text := io.StringIO()).writerow(
            fields if self.writable else [*fields, "readonly"]
        )
        return f"--mount={text.getvalue()[:-2]}"


class Image(NamedTuple):
    id: str
    digest: str | None  # one that was never pulled or pushed has none


class Engine(NamedTuple):
    program: str
    is_podman: bool  # which may be installed under the name docker
    is_rootless: bool  # so that its root is our user

    @property
    def user(self) -> str:
        """Under which the files that a container writes are ours."""
        return "0:0" if self.is_rootless else f"{os.getuid()}:{os.getgid()}"

    def run_flags(
        self, gpus: bool, memory: int, mounts: Sequence[Mount], variables: Mapping[str, str]
    ) -> list[str]:
        flags = [
            "--rm",
            "--interactive",
            "--entrypoint=sh",
            "--stop-timeout=0",
            "--log-driver=none",  # or the engine would store every event, and spend time on it
            "--uts=host",
            f"--shm-size={memory}",  # only what is used is taken; the default is 64 MB
            f"--user={self.user}",
        ]
        if self.is_podman:  # SELinux would shut out the mounts and the GPUs
            flags.append("--security-opt=label=disable")
        if gpus:
            flags.append("--device=nvidia.com/gpu=all" if self.is_podman else "--gpus=all")
        if gpus and not self.is_rootless:
            flags.append("--ulimit=memlock=-1:-1")
        flags += [mount.flag for mount in mounts]
        return flags + [f"--env={name}={value}" for name, value in variables.items()]

    def image(self, name: str, before_pull: Callable[[], None]) -> Image:
        try:
            printed = ask_engine(self.program, "image", "inspect", name)
        except RunError:
            before_pull()
            ask_engine(self.program, "pull", "--quiet", name)
            printed = ask_engine(self.program, "image", "inspect", name)
        found = json.loads(printed)[0]
        digests = sorted(each.rpartition("@")[2] for each in found.get("RepoDigests") or [])
        asked = name.partition("@")[2]
        return Image(found["Id"].removeprefix("sha256:"), asked or next(iter(digests), None))


def find_program(wanted: str | None) -> str:
    names = [wanted] if wanted else ["docker", "podman"]
    if program := next(filter(shutil.which, names), None):
        return program
    raise UsageError(f"--image needs {' or '.join(names)} on the PATH of {os.uname().nodename}.")


def describe(program: str) -> Engine:
    if "podman" in ask_engine(program, "--version").lower():
        return Engine(program, True, os.getuid() != 0)
    security = ask_engine(program, "info", "--format={{json .SecurityOptions}}")
    return Engine(program, False, "name=rootless" in security)


def ask_engine(program: str, *arguments: str) -> str:
    done = subprocess.run(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        stderr_text = without_credentials(done.stderr.strip())
        raise RunError(f"`{program} {' '.join(arguments)}` failed: {stderr_text}")
    return done.stdout


@contextlib.contextmanager
def removing(spec: Spec) -> Iterator[str]:
    """A container's name. Enter before adopting orphans, or the remover would be in our tree."""
    name = f"trainmark-{uuid.uuid4().hex[:12]}"
    with subprocess.Popen(
        ["sh", "-c", _REMOVER, find_program(spec.engine), name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as remover:
        remover.wait()
        try:
            yield name
        finally:
            remover.communicate(b"\n")


class Container:
    def __init__(self, spec: Spec, name: str, machine: Machine, report: Reporter) -> None:
        assert spec.image
        self.name, self._spec, self._machine = name, spec, machine
        self.engine = describe(find_program(spec.engine))
        self.image = self.engine.image(spec.image, lambda: report.progress(f"Pulling {spec.image}"))
        software = {
            "engine": "podman" if self.engine.is_podman else "docker",
            "image_id": f"sha256:{self.image.id}",
            "image_digest": self.image.digest,
        }
        report.emit(Facts(software=Software.of(software)))
        # What is built there fits only that image's Python.
        self.cache = cache_dir() / "images" / self.image.id[:16]
        self.cache.mkdir(parents=True, exist_ok=True)

    def command(
        self, *for_sh: str, name: str = "", mounts: Sequence[Mount] = (), flags: Sequence[str] = ()
    ) -> list[str]:
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables["TRAINMARK_CACHE"] = str(self.cache)
        if self.engine.user != "0:0":  # the image has no such account
            variables |= {"HOME": str(self.cache), "USER": "trainmark"}
        usual = self.engine.run_flags(
            wants_gpu(self._spec, self._machine),
            self._machine.memory or 0,
            [Mount(str(self.cache), writable=True), *mounts],
            variables,
        )
        flags = [*usual, f"--name={name or self.name}", *flags, *self._spec.engine_option]
        return [self.engine.program, "run", *flags, self.image.id, *for_sh]

    def start(
        self,
        *for_sh: str,
        mounts: Sequence[Mount],
        flags: Sequence[str],
        stderr: Any = subprocess.PIPE,
    ) -> "subprocess.Popen[bytes]":
        """The engine's client, whose input and output are those of `sh` in the container."""
        command = self.command(*for_sh, mounts=mounts, flags=flags)
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
        )

    def failure(self, code: int, stderr_text: str) -> RunError:
        for option, recorded in zip(
            self._spec.engine_option, self._spec.to_record()["engine_option"], strict=True
        ):
            stderr_text = stderr_text.replace(option, recorded)
        stderr_text = secrets.without_credentials(stderr_text.strip()[-_STDERR_CHARACTERS:])
        return RunError(
            f"The container of {self._spec.image} ended with status {code}. {stderr_text}"
        )
