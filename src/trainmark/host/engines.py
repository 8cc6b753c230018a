"""Docker and Podman: which one is here, what it says of an image, and its command line."""

import csv
import io
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trainmark.core.errors import RunError, UsageError
from trainmark.core.secrets import without_credentials


class Mount(NamedTuple):
    path: str  # the same inside and outside
    writable: bool

    @property
    def flag(self) -> str:
        fields = ["type=bind", f"source={os.path.realpath(self.path)}", f"target={self.path}"]
        # Both engines read it as CSV.
        csv.writer(text := io.StringIO()).writerow(fields + ["readonly"] * (not self.writable))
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
        complaint = without_credentials(done.stderr.strip())
        raise RunError(f"`{program} {' '.join(arguments)}` failed: {complaint}")
    return done.stdout
