"""boto3's clients, and its errors as ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainmark.core.errors import RunError, UsageError


def session() -> Any:
    try:
        import boto3
    except ImportError:
        raise UsageError("EC2 and S3 need boto3: pip install 'trainmark[aws]'.") from None
    with explaining("read the AWS configuration"):
        found = boto3.Session()
        if found.get_credentials() is None:
            raise UsageError(
                "No AWS credentials were found. Run `aws configure`, or set AWS_PROFILE."
            )
    return found


def client(service: str, region: str | None = None) -> Any:
    chosen = session()
    from botocore.config import Config

    with explaining(f"use {service}"):
        config = Config(connect_timeout=10, retries={"mode": "standard"})
        return chosen.client(service, region_name=region, config=config)


def code_of(error: BaseException) -> str:
    """AWS's name for what it refused, or nothing."""
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


@contextlib.contextmanager
def tolerating(*codes: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if code_of(error) not in codes:
            raise


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """A UsageError for what only the user can put right, and a RunError for what may pass."""
    from boto3.exceptions import Boto3Error
    from botocore import exceptions

    try:
        yield
    except exceptions.NoRegionError:
        raise UsageError("No AWS region is configured. Name one with --region.") from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.WaiterError,
        Boto3Error,
    ) as error:
        raise RunError(f"Cannot {action}: {error}") from None
    except exceptions.ClientError as error:
        refused = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500) < 500
        message = f"Cannot {action}: {error.response['Error'].get('Message')} ({code_of(error)})"
        raise (UsageError if refused else RunError)(message) from None
    except exceptions.BotoCoreError as error:
        raise UsageError(f"Cannot {action}: {error}") from None
