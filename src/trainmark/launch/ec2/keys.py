"""A rental's folder on this machine: its throw-away keys, and a lock while a command uses it."""

import shutil
import subprocess
from pathlib import Path
from typing import IO

from trainmark.core.errors import UsageError
from trainmark.core.files import lock
from trainmark.core.paths import cache_dir


def _root() -> Path:
    return cache_dir() / "ec2"


def known_regions() -> set[str]:
    """Where this machine has started something that it has not seen removed."""
    return {folder.parent.name for folder in _root().glob("*/*")}


class Keys:
    def __init__(self, region: str, rental: str) -> None:
        self._folder, self._alias = _root() / region / rental, f"trainmark-{rental}"
        self._lock: IO[bytes] | None = None

    def exist(self) -> bool:
        return self._folder.is_dir()

    def make(self) -> dict[str, object]:
        """Give the cloud-init settings that install them.

        The instances get a host key of our making, so even the first connection is checked.
        """
        self._folder.mkdir(mode=0o700, parents=True)
        self.claim()
        (_, login), (host_private, host) = self._generate("login"), self._generate("host")
        (self._folder / "host").unlink()
        (self._folder / "known_hosts").write_text(f"{self._alias} {host}\n")
        return {
            "ssh_authorized_keys": [login],
            "ssh_keys": {"ed25519_private": host_private, "ed25519_public": host},
        }

    def _generate(self, name: str) -> tuple[str, str]:
        if not shutil.which("ssh-keygen"):
            raise UsageError("--ec2 needs OpenSSH's ssh and ssh-keygen.")
        file = self._folder / name
        command = [
            "ssh-keygen",
            "-q",
            "-t",
            "ed25519",
            "-N",
            "",
            "-C",
            self._alias,
            "-f",
            str(file),
        ]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
        return file.read_text(), file.with_suffix(".pub").read_text().strip()

    def ssh_options(self) -> tuple[str, ...]:
        folder = str(self._folder).replace("%", "%%")
        return (
            f'IdentityFile="{folder}/login"',
            "IdentitiesOnly=yes",
            f'UserKnownHostsFile="{folder}/known_hosts"',
            f"HostKeyAlias={self._alias}",
            "StrictHostKeyChecking=yes",
            "CheckHostIP=no",
        )

    def claim(self) -> bool:
        """False if another command holds it. The kernel lets go for one that is killed."""
        self.release()
        try:
            self._lock = lock(self._folder / "lock", patience=0)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def in_use(self) -> bool:
        try:
            return self.exist() and not self.claim()
        finally:
            self.release()

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
