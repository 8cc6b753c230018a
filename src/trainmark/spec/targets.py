"""The options that say where a run happens: SSH hosts and container images."""

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainmark.core.errors import UsageError
from trainmark.spec.options import POSITIVE, Bounds, Needs, as_items, option

MAX_HOSTS = 128

_USER = r"(?:\w[\w.@\\$-]*@)?"
_HOST = re.compile(
    rf"{_USER}(?:\w[\w.+-]*|[\da-f]*:[\da-f]*:[\w:.%]*)"
    rf"|ssh://{_USER}(?:\w[\w.+-]*|\[[\w:.%]+\])(?::\d{{1,5}})?",
    re.I,
)
_IMAGE = re.compile(r"\w[\w./:-]*(?:@\w+:[\da-f]{32,})?", re.A)

_HOSTS = Needs("--host or --ec2", lambda spec: spec.host or spec.ec2)
_IN_AN_IMAGE = Needs("--image", lambda spec: spec.image)

_EC2 = Needs("--ec2", lambda spec: spec.ec2)


# These never repeat what they refuse, since it may hold a password.
def _parse_hosts(value: object) -> tuple[str, ...]:
    hosts = tuple(str(each).strip() for each in as_items(value))
    if not all(map(_HOST.fullmatch, hosts)):
        raise ValueError(
            "expected [USER@]HOST or ssh://[USER@]HOST:PORT, with no password. Repeat the option "
            "for several hosts."
        )
    if len(hosts) > MAX_HOSTS:
        raise ValueError(f"at most {MAX_HOSTS} hosts, not {len(hosts)}.")
    if twice := next((host for host in hosts if hosts.count(host) > 1), None):
        raise ValueError(f"{twice} is named twice.")
    return hosts


def _parse_ssh_options(value: object) -> tuple[str, ...]:
    found = [
        re.fullmatch(r"\s*(\w+)(?:\s*=\s*|\s+)([^\s\0][^\n\0]*)", str(e)) for e in as_items(value)
    ]
    if not all(found):
        raise ValueError("expected Key=Value, as in ssh_config: Port=2222.")
    return tuple(f"{each[1]}={each[2]}" for each in found if each)


def _parse_image(value: object) -> str:
    if not _IMAGE.fullmatch(image := str(value).strip()) or "://" in image:
        raise ValueError(
            "expected [REGISTRY/]NAME[:TAG][@DIGEST]. For a private registry, log in with "
            "`docker login` or `podman login` first."
        )
    return image


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    group: ClassVar[str] = "Targets"

    host: tuple[str, ...] = option(
        (),
        "placement",
        "Run on [USER@]HOST over SSH. Several hosts run one distributed job, unless you add "
        "--each.",
        parse=_parse_hosts,
    )
    ssh_option: tuple[str, ...] = option(
        (),
        "placement",
        "Pass an option to ssh, such as Port=2222. Repeatable.",
        parse=_parse_ssh_options,
        needs=_HOSTS,
    )
    each: bool = option(
        False, "placement", "Run a separate benchmark on each host, in parallel.", needs=_HOSTS
    )
    image: str | None = option(
        None, "placement", "Run in this container image.", parse=_parse_image
    )
    engine: Literal["docker", "podman"] | None = option(
        None,
        "placement",
        "Container engine. Default: Docker if it is installed, otherwise Podman.",
        needs=_IN_AN_IMAGE,
    )
    engine_option: tuple[str, ...] = option(
        (),
        "placement",
        "Pass a flag to the container engine's `run`, as in --engine-option=--cpus=4. Repeatable.",
        needs=_IN_AN_IMAGE,
    )
    price_per_hour: float | None = option(
        None,
        "placement",
        "Hourly price of one host, used to report the cost per million samples.",
        POSITIVE,
    )


def _name_like(pattern: str, example: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, name := str(value).strip().lower()):
            raise ValueError(f"expected a name such as {example}, not {value!r}.")
        return name

    return parse


parse_region = _name_like(r"[a-z]+(-[a-z]+)+-\d+", "us-east-1")


def _parse_ranges(value: object) -> tuple[str, ...]:
    parts = [part.strip() for item in as_items(value) for part in str(item).split(",")]
    try:
        return tuple(sorted({str(ipaddress.IPv4Network(part)) for part in parts}))
    except ValueError as error:
        raise ValueError(
            f"expected an IPv4 address, or a range as in 203.0.113.0/24: {error}."
        ) from None


def _parse_upload(value: object) -> str:
    found = re.fullmatch(r"(?i:s3)://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(/.*)?", str(value).strip())
    if not found:  # not echoed, since it may hold credentials
        raise ValueError(
            "expected s3://BUCKET or s3://BUCKET/PREFIX, with the bucket in lower case."
        )
    return f"s3://{found[1]}{(found[2] or '').rstrip('/')}"


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    group: ClassVar[str] = "Cloud"

    ec2: str | None = option(
        None,
        "placement",
        "Run on new EC2 instances of this type.",
        parse=_name_like(r"[a-z0-9-]+\.[a-z0-9-]+", "g6.xlarge"),
    )
    ssh_from: tuple[str, ...] = option(
        (),
        "placement",
        "IPv4 address or range allowed to reach the instances over SSH; it must include yours. "
        "Repeatable.",
        parse=_parse_ranges,
        needs=_EC2,
    )
    region: str | None = option(
        None,
        "placement",
        "AWS region. Default: the one in your AWS configuration.",
        parse=parse_region,
        needs=_EC2,
    )
    ami: str | None = option(
        None,
        "placement",
        "AMI for the instances. Default: Ubuntu 24.04, with NVIDIA's driver on GPU instances.",
        parse=_name_like(r"ami-[0-9a-f]+", "ami-0123456789abcdef0"),
        needs=_EC2,
    )
    count: int = option(
        1, "placement", "Number of instances.", Bounds(at_least=1, at_most=MAX_HOSTS), needs=_EC2
    )
    spot: bool = option(False, "placement", "Use spot instances.", needs=_EC2)
    subnet: str | None = option(
        None,
        "placement",
        "Subnet for the instances, which also sets their zone. Default: any in the default VPC.",
        parse=_name_like(r"subnet-[0-9a-f]+", "subnet-0123456789abcdef0"),
        needs=_EC2,
    )
    disk_gib: int = option(
        50,
        "placement",
        "Disk space per instance in GiB, in addition to the AMI's size.",
        Bounds(at_least=0, at_most=16_000),
        needs=_EC2,
    )
    ec2_minutes: int = option(
        120,
        "placement",
        "Time limit in minutes, after which each instance terminates itself.",
        Bounds(at_least=15, at_most=7 * 24 * 60),
        needs=_EC2,
    )
    keep: bool = option(
        False,
        "placement",
        "Leave the instances running, and reuse those that an earlier --keep left.",
        needs=_EC2,
    )
    upload: str | None = option(
        None, "placement", "Upload each run's folder to s3://BUCKET/PREFIX.", parse=_parse_upload
    )

    def check_together(self: Any) -> None:
        if self.ec2 and not self.ssh_from:
            raise UsageError(
                "--ec2 needs --ssh-from: the address or range that you connect from, "
                "as in 203.0.113.7 or 203.0.113.0/24."
            )
        if self.ec2 and getattr(self, "checkpoint_dir", None) and not self.eval:
            raise UsageError(
                "--ec2 deletes the instances' disks, and the checkpoints on them. Drop "
                "--checkpoint-dir, or start an instance yourself and name it with --host."
            )
        if self.ec2 and self.host:
            raise UsageError("--ec2 starts the hosts, so --host cannot apply. Drop one.")
