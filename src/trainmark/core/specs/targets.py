"""The options that say where a run happens: SSH hosts and container images."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from trainmark.core.options import POSITIVE, Needs, as_items, option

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
        "Run on [USER@]HOST over SSH. Repeat it for one distributed job, or for --each.",
        parse=_parse_hosts,
    )
    ssh_option: tuple[str, ...] = option(
        (),
        "placement",
        "An option for ssh, as in Port=2222. Repeatable.",
        parse=_parse_ssh_options,
        needs=_HOSTS,
    )
    each: bool = option(
        False, "placement", "Run on every host by itself, all at once.", needs=_HOSTS
    )
    image: str | None = option(
        None, "placement", "Run in this container image.", parse=_parse_image
    )
    engine: Literal["docker", "podman"] | None = option(
        None, "placement", "Default: the first of these that is installed.", needs=_IN_AN_IMAGE
    )
    engine_option: tuple[str, ...] = option(
        (),
        "placement",
        "A flag for the engine's `run`, as in --engine-option=--cpus=4. Repeatable.",
        needs=_IN_AN_IMAGE,
    )
    price_per_hour: float | None = option(
        None, "placement", "What one host costs an hour, for the cost of its samples.", POSITIVE
    )
