"""Finding, by their tags, the things that we made on EC2, and removing them."""

import getpass
import platform
import re
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from trainmark.core.errors import RunError
from trainmark.launch import aws
from trainmark.launch.ec2.keys import Keys

TAG_PREFIX = "trainmark:"
POLL_SECONDS = 5.0
_REMOVAL_SECONDS = 1200.0  # large GPU instances take many minutes to shut down


def owner() -> str:
    return f"{getpass.getuser()}@{platform.node()}"


@dataclass
class Rental:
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


def find_rentals(ec2: Any) -> list[Rental]:
    found: dict[str, Rental] = {}
    _gather(ec2, found, {"Name": "tag-key", "Values": [f"{TAG_PREFIX}id"]})
    return [each for _, each in sorted(found.items()) if each.instances or each.groups]


def _gather(ec2: Any, rentals: dict[str, Rental], wanted: dict[str, Any]) -> None:
    def described(operation: str, path: str) -> Iterable[tuple[Rental, dict[str, Any]]]:
        for thing in ec2.get_paginator(operation).paginate(Filters=[wanted]).search(path):
            tags = {
                tag["Key"].removeprefix(TAG_PREFIX): tag["Value"]
                for tag in thing.get("Tags", [])
                if tag["Key"].startswith(TAG_PREFIX)
            }
            if re.fullmatch("[0-9a-f]{12}", name := tags.get("id", "")):  # it names a folder here
                yield rentals.setdefault(name, Rental(ec2, name, tags)), thing

    with aws.explaining(f"list what is in {ec2.meta.region_name}"):
        for rental, instance in described("describe_instances", "Reservations[].Instances[]"):
            rental.instances[instance["InstanceId"]] = instance
            if instance["State"]["Name"] == "terminated":
                del rental.instances[instance["InstanceId"]]
        for rental, group in described("describe_security_groups", "SecurityGroups[]"):
            rental.groups.add(group["GroupId"])


def remove(rentals: Sequence[Rental]) -> None:
    """One that cannot be removed does not spare the others."""
    deadline, left, errors = time.monotonic() + _REMOVAL_SECONDS, list(rentals), []
    # On threads, so that another Ctrl-C can end the wait but not the order to terminate.
    with ThreadPoolExecutor(max(1, len(left))) as pool:
        while left:
            attempts, left = [(each, pool.submit(_try_to_remove, each)) for each in left], []
            for rental, attempt in attempts:
                if error := attempt.exception():
                    errors.append((rental, str(error)))
                elif not attempt.result() and time.monotonic() > deadline:
                    errors.append((rental, "The instances have not finished shutting down."))
                elif not attempt.result():
                    left.append(rental)
            time.sleep(POLL_SECONDS if left else 0)
    if errors:
        raise RunError(
            "\n".join(
                f"{why} Run `trainmark cloud down {each.id} --region {each.region}`."
                for each, why in errors
            )
        )


def _try_to_remove(rental: Rental) -> bool:
    ec2 = rental.ec2
    with aws.explaining(f"remove {rental.id}"):
        try:
            rental.refresh()
        finally:  # what is known to cost money goes, even if the listing fails
            with aws.tolerating("InvalidInstanceID.NotFound"):  # not yet, or no longer
                if rental.instances:
                    ec2.terminate_instances(InstanceIds=list(rental.instances))
        # EC2 refuses this while any instance has the group, so success shows that all are gone.
        for group in sorted(rental.groups):
            with aws.tolerating("DependencyViolation"):
                with aws.tolerating("InvalidGroup.NotFound"):
                    ec2.delete_security_group(GroupId=group)
                rental.groups.remove(group)
    if not rental.groups:
        rental.keys.delete()
    return not rental.groups
