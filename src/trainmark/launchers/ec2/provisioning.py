"""Instances that are ready for SSH: new ones, or kept ones."""

import hashlib
import json
import secrets
import subprocess
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.launchers import aws
from trainmark.launchers.ec2 import inventory
from trainmark.launchers.ec2.inventory import (
    TAG_PREFIX,
    InstanceGroup,
    find_instance_groups,
    owner,
    remove,
)
from trainmark.launchers.ssh import explain_stderr, ssh_command
from trainmark.spec.base import Spec
from trainmark.spec.options import options_of
from trainmark.spec.targets import CloudOptions

_UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
_WITH_DRIVER = (
    "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)
# By a word in the AMI's name or description.
_USERS = {"ubuntu": "ubuntu", "debian": "admin", "rocky": "rocky"}

# It runs at every boot, since a restart forgets a pending shutdown.
_LIMIT_PATH = "/var/lib/cloud/scripts/per-boot/trainmark-time-limit"
_LIMIT_SCRIPT = """#!/bin/sh
minutes=$(( ({expiry} - $(date +%s) + 59) / 60 ))
shutdown -P "+$(( minutes > 0 ? minutes : 0 ))"
"""

READY_SECONDS = 600.0
# systemd refuses logins in the last five minutes before a shutdown.
_LEAST_LEFT = timedelta(minutes=10)
_TIME_TO_SAVE = timedelta(minutes=5)


def choose_image(ec2: Any, wanted: Spec) -> dict[str, Any]:
    ami = wanted.ami or _default_ami(ec2, wanted)
    images = ec2.describe_images(ImageIds=[ami])["Images"]
    if not images:
        raise UsageError(f"There is no {ami} in {ec2.meta.region_name}.")
    return dict(images[0])


def _default_ami(ec2: Any, wanted: Spec) -> str:
    (kind,) = ec2.describe_instance_types(InstanceTypes=[wanted.ec2])["InstanceTypes"]
    arm = "arm64" in kind["ProcessorInfo"]["SupportedArchitectures"]
    if any(gpu["Manufacturer"] == "NVIDIA" for gpu in kind.get("GpuInfo", {}).get("Gpus", [])):
        name = _WITH_DRIVER.format("arm64" if arm else "x86_64")
    elif wanted.image:
        raise UsageError(
            f"--image needs an --ami with Docker: the default for {wanted.ec2} has none."
        )
    else:
        name = _UBUNTU.format("arm64" if arm else "amd64")
    with aws.explaining(f"look up the default AMI, {name}, so name one with --ami"):
        found = aws.client("ssm", ec2.meta.region_name).get_parameter(Name=name)
    return str(found["Parameter"]["Value"])


def login_user(image: dict[str, Any]) -> str:
    text = f"{image.get('Name')} {image.get('Description')}".lower()
    return next((user for word, user in _USERS.items() if word in text), "ec2-user")


def start_instances(instance_group: InstanceGroup, wanted: Spec, image: dict[str, Any]) -> None:
    """The group learns of each thing as it is made, so that a failure can remove it."""
    expiry = round(datetime.fromisoformat(instance_group.tags["expires"]).timestamp())
    limit = {
        "path": _LIMIT_PATH,
        "permissions": "0755",
        "content": _LIMIT_SCRIPT.format(expiry=expiry),
    }
    settings = instance_group.keys.make() | {"write_files": [limit]}
    request = {
        "ImageId": image["ImageId"],
        "InstanceType": wanted.ec2,
        "MinCount": wanted.count,
        "MaxCount": wanted.count,
        "UserData": f"#cloud-config\n{json.dumps(settings)}\n",
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpTokens": "required"},
        "BlockDeviceMappings": _disks(image, wanted.disk_gib),
        "SecurityGroupIds": [_make_group(instance_group, wanted)],
        "TagSpecifications": _tagging(instance_group, "instance", "volume"),
    }
    if wanted.subnet:
        request["SubnetId"] = wanted.subnet
    if wanted.spot:  # a one-time request, which starts nothing again
        request["InstanceMarketOptions"] = {"MarketType": "spot"}
    started = instance_group.ec2.run_instances(**request)["Instances"]
    instance_group.instances |= {each["InstanceId"]: each for each in started}


def _tagging(instance_group: InstanceGroup, *kinds: str) -> list[dict[str, Any]]:
    tags = {TAG_PREFIX + name: value for name, value in instance_group.tags.items()}
    tags["Name"] = f"trainmark-{instance_group.id}"
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [{"ResourceType": kind, "Tags": listed} for kind in kinds]


def _disks(image: dict[str, Any], room: int) -> list[dict[str, Any]]:
    """An AMI may ask for disks that outlive the instance."""
    disks = []
    for each in image["BlockDeviceMappings"]:
        if "Ebs" in each:
            disk: dict[str, Any] = {"DeleteOnTermination": True}
            if each["DeviceName"] == image["RootDeviceName"]:
                disk["VolumeSize"] = each["Ebs"]["VolumeSize"] + room
            disks.append({"DeviceName": each["DeviceName"], "Ebs": disk})
    return disks


def _make_group(instance_group: InstanceGroup, wanted: Spec) -> str:
    ec2 = instance_group.ec2
    if wanted.subnet:
        networks = ec2.describe_subnets(SubnetIds=[wanted.subnet])["Subnets"]
    else:
        networks = ec2.describe_vpcs(Filters=[{"Name": "is-default", "Values": ["true"]}])["Vpcs"]
    if not networks:
        raise UsageError(
            f"{instance_group.region} has no default VPC. Name a subnet with --subnet."
        )
    group: str = ec2.create_security_group(
        GroupName=f"trainmark-{instance_group.id}",
        Description="SSH from the range that was named, and anything between these instances",
        VpcId=networks[0]["VpcId"],
        TagSpecifications=_tagging(instance_group, "security-group"),
    )["GroupId"]
    instance_group.groups.add(group)
    ec2.get_waiter("security_group_exists").wait(
        GroupIds=[group], WaiterConfig={"Delay": 1, "MaxAttempts": 60}
    )
    ranges = [{"CidrIp": each} for each in wanted.ssh_from]
    ec2.authorize_security_group_ingress(
        GroupId=group,
        IpPermissions=[
            {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": ranges},
            {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]},
        ],
    )
    return group


def reuse_key(spec: Spec) -> str:
    """Equal for Specs that the same instances can serve."""
    names = [each.name for each in options_of(CloudOptions) if each.needs or each.name == "ec2"]
    return hashlib.sha256(repr([getattr(spec, name) for name in names]).encode()).hexdigest()[:16]


def provision(spec: Spec, progress: Callable[[str], None]) -> InstanceGroup:
    """Claimed for this command. If they never become ready, they are removed."""
    ec2 = aws.client("ec2", spec.region)
    if spec.keep and (kept := _kept(ec2, spec)):
        progress(f"Using the kept instances of {kept.id}, which end at {kept.tags['expires']}")
        return kept
    name, action = secrets.token_hex(6), f"start {spec.ec2} in {ec2.meta.region_name}"
    with aws.explaining(action):
        image = choose_image(ec2, spec)
    expires = _time_from_now(timedelta(minutes=spec.ec2_minutes))
    tags = {"id": name, "owner": owner(), "expires": expires, "user": login_user(image)}
    instance_group = InstanceGroup(
        ec2, name, tags | ({"kept": reuse_key(spec)} if spec.keep else {})
    )
    try:
        progress(f"Starting {spec.count} × {spec.ec2} as {name}, until {expires} at the latest")
        with aws.explaining(action):
            start_instances(instance_group, spec, image)
        _await_ssh(instance_group, spec)
    except BaseException:
        instance_group.keys.release()
        try:
            progress(f"Removing {name}")
        finally:  # also when there is no terminal left to tell
            remove([instance_group])
        raise
    return instance_group


def _time_from_now(ahead: timedelta) -> str:
    return (datetime.now(timezone.utc) + ahead).isoformat(timespec="seconds")


def _kept(ec2: Any, spec: Spec) -> InstanceGroup | None:
    for instance_group in find_instance_groups(ec2):
        fits = (
            instance_group.tags.get("kept") == reuse_key(spec)
            and len(instance_group.running) == spec.count
        )
        if (
            fits
            and instance_group.keys.exist()
            and instance_group.tags["expires"] > _time_from_now(_LEAST_LEFT)
        ):
            if not instance_group.keys.claim():  # two runs at once would slow each other down
                raise UsageError(
                    f"Another command is using the kept instances of {instance_group.id}."
                )
            return instance_group
    return None


def hosts(instance_group: InstanceGroup) -> tuple[str, ...]:
    return tuple(
        each.get("PublicIpAddress") or each["PrivateIpAddress"] for each in instance_group.running
    )


def ssh_options(instance_group: InstanceGroup, spec: Spec) -> tuple[str, ...]:
    """ssh takes the first value: the user's may change the login, but not the host key's check."""
    return (
        *instance_group.keys.ssh_options(),
        *spec.ssh_option,
        f"User={instance_group.tags['user']}",
    )


def runs_end(instance_group: InstanceGroup) -> float:
    """A run is stopped in order at this time, rather than cut off by the shutdown."""
    return (datetime.fromisoformat(instance_group.tags["expires"]) - _TIME_TO_SAVE).timestamp()


def facts(instance_group: InstanceGroup, spec: Spec) -> dict[str, object]:
    first = instance_group.running[0]
    return {
        "cloud": "AWS",
        "region": instance_group.region,
        "zone": first["Placement"]["AvailabilityZone"],
        "instance_type": first["InstanceType"],
        "ami": first["ImageId"],
        "spot": spec.spot,
    }


def require_running(instance_group: InstanceGroup, spec: Spec) -> None:
    instance_group.refresh()
    states = [each["State"]["Name"] for each in instance_group.instances.values()]
    if states.count("running") + states.count("pending") < spec.count:
        causes = f"their time limit is {instance_group.tags['expires']} (--ec2-minutes)"
        causes += ", and EC2 may take spot instances back" if spec.spot else ""
        raise RunError(f"Not all the instances of {instance_group.id} are still running: {causes}.")


def _await_ssh(instance_group: InstanceGroup, spec: Spec) -> None:
    deadline, why = time.monotonic() + READY_SECONDS, "They did not boot."
    ready: set[str] = set()
    while True:
        require_running(instance_group, spec)
        for host in [host for host in hosts(instance_group) if host not in ready]:
            if refusal := _ssh_error(host, ssh_options(instance_group, spec)):
                why = f"{host}: {refusal}"
                break
            ready.add(host)
        if len(ready) >= spec.count:
            return
        if time.monotonic() > deadline:
            raise RunError(
                f"The instances could not be reached within {READY_SECONDS:g} s. {why}\n"
                f"Is your address in --ssh-from {','.join(spec.ssh_from)}? The AMI must run "
                f"cloud-init; if its user is not {instance_group.tags['user']}, "
                "add --ssh-option User=NAME."
            )
        time.sleep(inventory.POLL_SECONDS)


def _ssh_error(host: str, options: tuple[str, ...]) -> str | None:
    """The shell that it starts finds no input, and ends."""
    command = ssh_command(host, options)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    message = explain_stderr(done.stderr.strip().rpartition("\n")[2], options).partition("\n")[0]
    return (message or f"ssh ended with status {done.returncode}.") if done.returncode else None
