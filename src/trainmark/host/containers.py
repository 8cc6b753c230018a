"""An agent's containers, which are removed however the agent ends."""

import contextlib
import os
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from trainmark.core import secrets
from trainmark.core.errors import RunError
from trainmark.core.events import Reporter
from trainmark.core.paths import cache_dir
from trainmark.core.specs.base import Spec
from trainmark.host.child import wants_gpu
from trainmark.host.engines import Mount, describe, find_program

# It outlives even a killed agent, whose death ends its input. Then the engine may still be
# creating the container, so it looks twice.
_REMOVER = """exec 3<&0
remove() { for name in "$1" "$1-probe"; do "$0" rm --force --volumes "$name" >/dev/null; done; }
(read -r _ <&3 || { remove "$1"; sleep 2; }; remove "$1") &"""
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SSH_CONNECTION")
_COMPLAINT_CHARACTERS = 1500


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
    def __init__(self, spec: Spec, name: str, machine: dict[str, Any], report: Reporter) -> None:
        assert spec.image
        self.name, self._spec, self._machine = name, spec, machine
        self.engine = describe(find_program(spec.engine))
        self.image = self.engine.image(spec.image, lambda: report.progress(f"Pulling {spec.image}"))
        software = {
            "engine": "podman" if self.engine.is_podman else "docker",
            "image_id": f"sha256:{self.image.id}",
            "image_digest": self.image.digest,
        }
        report.emit("facts", software=software)
        # What is built there fits only that image's Python.
        self.cache = cache_dir() / "images" / self.image.id[:16]
        self.cache.mkdir(parents=True, exist_ok=True)

    def command(
        self, *for_sh: str, name: str = "", mounts: Sequence[Mount] = (), more: Sequence[str] = ()
    ) -> list[str]:
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        variables["TRAINMARK_CACHE"] = str(self.cache)
        if self.engine.user != "0:0":  # the image has no such account
            variables |= {"HOME": str(self.cache), "USER": "trainmark"}
        flags = self.engine.run_flags(
            wants_gpu(self._spec, self._machine),
            self._machine["memory"],
            [Mount(str(self.cache), writable=True), *mounts],
            variables,
        )
        flags += [f"--name={name or self.name}", *more, *self._spec.engine_option]
        return [self.engine.program, "run", *flags, self.image.id, *for_sh]

    def failure(self, code: int, complaint: str) -> RunError:
        for option, recorded in zip(
            self._spec.engine_option, self._spec.to_record()["engine_option"], strict=True
        ):
            complaint = complaint.replace(option, recorded)
        complaint = secrets.without_credentials(complaint.strip()[-_COMPLAINT_CHARACTERS:])
        return RunError(
            f"The container of {self._spec.image} ended with status {code}. {complaint}"
        )
