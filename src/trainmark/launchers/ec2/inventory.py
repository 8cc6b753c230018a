"""Finding, by their tags, the things that we made on EC2, and removing them."""

import getpass
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.files import lock
from trainmark.core.paths import cache_dir
from trainmark.launchers import aws

TAG_PREFIX = "trainmark:"
POLL_SECONDS = 5.0
_REMOVAL_SECONDS = 1200.0  # large GPU instances take many minutes to shut down


def _root() -> Path:
    return cache_dir() / "ec2"


def known_regions() -> set[str]:
    """Where this machine has started something that it has not seen removed."""
    return {folder.parent.name for folder in _root().glob("*/*")}


class Keys:
    def __init__(self, region: str, instance_group: str) -> None:
        self._folder, self._alias = _root() / region / instance_group, f"trainmark-{instance_group}"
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
            self._lock = lock(self._folder / "lock", timeout=0)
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


def owner() -> str:
    return f"{getpass.getuser()}@{platform.node()}"


@dataclass
class InstanceGroup:
    ec2: Any
    id: str
    tags: dict[str, str] = field(default_factory=dict)  # without their prefix
    instances: dict[str, dict[str, Any]] = field(default_factory=dict)  # but terminated ones
    groups: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.region: str = self.ec2.meta.region_name
        self.keys = Keys(self.region, self.id)

    @property
    def running(self) -> list[dict[str, Any]]:
        found = [each for each in self.instances.values() if each["State"]["Name"] == "running"]
        return sorted(found, key=lambda each: each["InstanceId"])

    def refresh(self) -> None:
        """EC2's listings lag behind, so whatever they do not mention is still taken to exist."""
        _gather(self.ec2, {self.id: self}, {"Name": f"tag:{TAG_PREFIX}id", "Values": [self.id]})

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "region": self.region,
            **{name: self.tags.get(name) for name in ("owner", "expires")},
            "kept": "kept" in self.tags,
            "in_use": self.keys.in_use(),
            "instances": [
                {
                    "id": name,
                    "type": each["InstanceType"],
                    "state": each["State"]["Name"],
                    "address": each.get("PublicIpAddress") or each.get("PrivateIpAddress"),
                }
                for name, each in sorted(self.instances.items())
            ],
            "security_groups": sorted(self.groups),
        }


def find_instance_groups(ec2: Any) -> list[InstanceGroup]:
    found: dict[str, InstanceGroup] = {}
    _gather(ec2, found, {"Name": "tag-key", "Values": [f"{TAG_PREFIX}id"]})
    return [each for _, each in sorted(found.items()) if each.instances or each.groups]


def _gather(ec2: Any, instance_groups: dict[str, InstanceGroup], wanted: dict[str, Any]) -> None:
    def described(operation: str, path: str) -> Iterable[tuple[InstanceGroup, dict[str, Any]]]:
        for thing in ec2.get_paginator(operation).paginate(Filters=[wanted]).search(path):
            tags = {
                tag["Key"].removeprefix(TAG_PREFIX): tag["Value"]
                for tag in thing.get("Tags", [])
                if tag["Key"].startswith(TAG_PREFIX)
            }
            if re.fullmatch("[0-9a-f]{12}", name := tags.get("id", "")):  # it names a folder here
                yield instance_groups.setdefault(name, InstanceGroup(ec2, name, tags)), thing

    with aws.explaining(f"list what is in {ec2.meta.region_name}"):
        for instance_group, instance in described(
            "describe_instances", "Reservations[].Instances[]"
        ):
            instance_group.instances[instance["InstanceId"]] = instance
            if instance["State"]["Name"] == "terminated":
                del instance_group.instances[instance["InstanceId"]]
        for instance_group, group in described("describe_security_groups", "SecurityGroups[]"):
            instance_group.groups.add(group["GroupId"])


def remove(instance_groups: Sequence[InstanceGroup]) -> None:
    """One that cannot be removed does not spare the others."""
    deadline, left, errors = time.monotonic() + _REMOVAL_SECONDS, list(instance_groups), []
    # On threads, so that another Ctrl-C can end the wait but not the request to terminate.
    with ThreadPoolExecutor(max(1, len(left))) as pool:
        while left:
            attempts, left = [(each, pool.submit(_try_to_remove, each)) for each in left], []
            for instance_group, attempt in attempts:
                if error := attempt.exception():
                    errors.append((instance_group, str(error)))
                elif not attempt.result() and time.monotonic() > deadline:
                    errors.append(
                        (instance_group, "The instances have not finished shutting down.")
                    )
                elif not attempt.result():
                    left.append(instance_group)
            time.sleep(POLL_SECONDS if left else 0)
    if errors:
        raise RunError(
            "\n".join(
                f"{why} Run `trainmark cloud down {each.id} --region {each.region}`."
                for each, why in errors
            )
        )


def _try_to_remove(instance_group: InstanceGroup) -> bool:
    ec2 = instance_group.ec2
    with aws.explaining(f"remove {instance_group.id}"):
        try:
            instance_group.refresh()
        finally:  # what is known to cost money goes, even if the listing fails
            with aws.tolerating("InvalidInstanceID.NotFound"):  # not yet, or no longer
                if instance_group.instances:
                    ec2.terminate_instances(InstanceIds=list(instance_group.instances))
        # EC2 refuses this while any instance has the group, so success shows that all are gone.
        for group in sorted(instance_group.groups):
            with aws.tolerating("DependencyViolation"):
                with aws.tolerating("InvalidGroup.NotFound"):
                    ec2.delete_security_group(GroupId=group)
                instance_group.groups.remove(group)
    if not instance_group.groups:
        instance_group.keys.delete()
    return not instance_group.groups
