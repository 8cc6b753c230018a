import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import sshd


@pytest.fixture(scope="module")
def two_servers(tmp_path_factory):
    with sshd.serving(tmp_path_factory.mktemp("ssh"), count=2) as hosts:
        yield hosts


@pytest.fixture
def hosts(two_servers):
    yield two_servers
    for server in two_servers.servers:
        (server.home / ".profile").write_text("")


@pytest.fixture
def bare_python(tmp_path):
    """A PATH whose Python has no packages, not even pip."""
    folder = tmp_path / "bare" / "bin"
    folder.mkdir(parents=True)
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    (folder / "sh").symlink_to("/bin/sh")
    (folder.parent / "pyvenv.cfg").write_text(
        f"home = {Path(sys.executable).resolve().parent}\ninclude-system-site-packages = false\n"
    )
    return folder


class Engine:
    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "images", "registry", "containers"):
            (folder / name).mkdir(parents=True)
        for name in ("docker", "podman"):
            script = Path(__file__).with_name("engine.py")
            command = shlex.join([sys.executable, "-IS", str(script), name, str(folder)])
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)

    def publish(self, image, **variables):
        """An image is the environment that its containers start with."""
        identity = hashlib.sha256(image.encode()).hexdigest()
        own = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
        (self.folder / "registry" / identity).write_text(json.dumps(own | variables))
        return identity

    def pull(self, image):
        subprocess.run([self.folder / "bin" / "docker", "pull", "--quiet", image], check=True)

    def calls(self, verb):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call[0] == verb]

    @property
    def containers(self):
        return list((self.folder / "containers").iterdir())


@pytest.fixture
def engine(tmp_path, monkeypatch):
    made = Engine(tmp_path / "engine")
    monkeypatch.setenv("PATH", f"{made.folder / 'bin'}:{os.environ['PATH']}")
    return made
