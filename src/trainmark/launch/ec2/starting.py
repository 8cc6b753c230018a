"""Starting a rental's instances, each of which will end by itself."""

import json
from datetime import datetime
from typing import Any

from trainmark.core.errors import UsageError
from trainmark.core.specs.base import Spec
from trainmark.launch import aws
from trainmark.launch.ec2.inventory import TAG_PREFIX, Rental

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


def start_instances(rental: Rental, wanted: Spec, image: dict[str, Any]) -> None:
    """`rental` learns of each thing as it is made, so that a failure can remove it."""
    expiry = round(datetime.fromisoformat(rental.tags["expires"]).timestamp())
    limit = {
        "path": _LIMIT_PATH,
        "permissions": "0755",
        "content": _LIMIT_SCRIPT.format(expiry=expiry),
    }
    settings = rental.keys.make() | {"write_files": [limit]}
    request = {
        "ImageId": image["ImageId"],
        "InstanceType": wanted.ec2,
        "MinCount": wanted.count,
        "MaxCount": wanted.count,
        "UserData": f"#cloud-config\n{json.dumps(settings)}\n",
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpTokens": "required"},
        "BlockDeviceMappings": _disks(image, wanted.disk_gib),
        "SecurityGroupIds": [_make_group(rental, wanted)],
        "TagSpecifications": _tagging(rental, "instance", "volume"),
    }
    if wanted.subnet:
        request["SubnetId"] = wanted.subnet
    if wanted.spot:  # a one-time request, which starts nothing again
        request["InstanceMarketOptions"] = {"MarketType": "spot"}
    started = rental.ec2.run_instances(**request)["Instances"]
    rental.instances |= {each["InstanceId"]: each for each in started}


def _tagging(rental: Rental, *kinds: str) -> list[dict[str, Any]]:
    tags = {TAG_PREFIX + name: value for name, value in rental.tags.items()}
    tags["Name"] = f"trainmark-{rental.id}"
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


def _make_group(rental: Rental, wanted: Spec) -> str:
    ec2 = rental.ec2
    if wanted.subnet:
        networks = ec2.describe_subnets(SubnetIds=[wanted.subnet])["Subnets"]
    else:
        networks = ec2.describe_vpcs(Filters=[{"Name": "is-default", "Values": ["true"]}])["Vpcs"]
    if not networks:
        raise UsageError(f"{rental.region} has no default VPC. Name a subnet with --subnet.")
    group: str = ec2.create_security_group(
        GroupName=f"trainmark-{rental.id}",
        Description="SSH from the range that was named, and anything between these instances",
        VpcId=networks[0]["VpcId"],
        TagSpecifications=_tagging(rental, "security-group"),
    )["GroupId"]
    rental.groups.add(group)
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
