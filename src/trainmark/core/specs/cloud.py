"""The options for machines and storage that are rented."""

from dataclasses import dataclass
from typing import ClassVar

from trainmark.core.options import option


@dataclass(frozen=True, kw_only=True)
class CloudOptions:
    group: ClassVar[str] = "Cloud"

    ec2: str | None = option(None, "placement", "Run on new EC2 instances of this type.")
    upload: str | None = option(None, "placement", "Copy each run's folder to s3://BUCKET/PREFIX.")
