"""The options for machines and storage that are rented."""

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from trainmark.core.errors import UsageError
from trainmark.core.options import Bounds, Needs, as_items, option
from trainmark.core.specs.targets import MAX_HOSTS

_EC2 = Needs("--ec2", lambda spec: spec.ec2)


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
        "The address or range that may reach them over SSH, which must hold yours. Repeatable.",
        parse=_parse_ranges,
        needs=_EC2,
    )
    region: str | None = option(
        None, "placement", "Default: your AWS configuration's.", parse=parse_region, needs=_EC2
    )
    ami: str | None = option(
        None,
        "placement",
        "Their machine image. Default: Ubuntu 24.04, with NVIDIA's driver if they have GPUs.",
        parse=_name_like(r"ami-[0-9a-f]+", "ami-0123456789abcdef0"),
        needs=_EC2,
    )
    count: int = option(
        1, "placement", "How many instances.", Bounds(at_least=1, at_most=MAX_HOSTS), needs=_EC2
    )
    spot: bool = option(False, "placement", "Use spot instances.", needs=_EC2)
    subnet: str | None = option(
        None,
        "placement",
        "Their subnet, and so their zone. Default: any of the default VPC.",
        parse=_name_like(r"subnet-[0-9a-f]+", "subnet-0123456789abcdef0"),
        needs=_EC2,
    )
    disk_gib: int = option(
        50,
        "placement",
        "Room on each one's disk, beyond the AMI's own size.",
        Bounds(at_least=0, at_most=16_000),
        needs=_EC2,
    )
    ec2_minutes: int = option(
        120,
        "placement",
        "Each instance terminates itself after this long, whatever happens.",
        Bounds(at_least=15, at_most=7 * 24 * 60),
        needs=_EC2,
    )
    keep: bool = option(
        False, "placement", "Leave them running, and use any that were left so.", needs=_EC2
    )
    rental: str | None = option(None, "placement", "Whose instances --host names.", hidden=True)
    rental_ends: float | None = option(
        None, "placement", "When runs on them must end, in seconds since 1970.", hidden=True
    )
    upload: str | None = option(
        None, "placement", "Copy each run's folder to s3://BUCKET/PREFIX.", parse=_parse_upload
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
        if self.ec2 and self.host and not self.rental:
            raise UsageError("--ec2 starts the hosts, so --host cannot apply. Drop one.")
