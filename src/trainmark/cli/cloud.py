"""`trainmark cloud`."""

from typing import Annotated, Any

from cyclopts import App, Parameter

from trainmark.cli.common import HELP_FLAGS, Json, print_json
from trainmark.cli.exits import warn
from trainmark.core.errors import UsageError
from trainmark.launchers import aws
from trainmark.launchers.ec2.inventory import (
    InstanceGroup,
    find_instance_groups,
    known_regions,
    owner,
    remove,
)
from trainmark.report.text import console, table
from trainmark.spec.targets import parse_region

Regions = Annotated[
    list[str] | None,
    Parameter(
        help="A region, or all. Repeatable. Default: the configured one, and any in which this "
        "machine has left something."
    ),
]

command = App(name="cloud", help_flags=HELP_FLAGS)


@command.command(name="list")
def list_instance_groups(*, region: Regions = None, json: Json = False) -> None:
    """List the instances and security groups that trainmark made."""
    regions = _regions(region)
    found = [group.to_dict() for group in _find(regions)]
    _show(found, json, f"trainmark has nothing in {', '.join(regions)}.")


@command.command
def down(
    *ids: Annotated[str, Parameter(name="ID", help="Default: yours that no command is using.")],
    everyones: Annotated[
        bool,
        Parameter("--all", help="Also those in use, and other people's.", show_default=False),
    ] = False,
    region: Regions = None,
    json: Json = False,
) -> None:
    """Remove instances and security groups that trainmark made, and nothing else."""
    regions, chosen = _regions(region), []
    found = _find(regions)
    if unknown := set(ids) - {group.id for group in found}:
        raise UsageError(f"There is no {', '.join(sorted(unknown))} in {', '.join(regions)}.")
    for group in [group for group in found if group.id in ids or not ids]:
        if not (ids or everyones) and (why := _reason_to_keep(group)):
            warn(f"Leaving {group.id}, which is {why}. Name it, or add --all.")
        else:
            chosen.append(group)
    removed = [group.to_dict() for group in chosen]
    if chosen:
        warn(f"Removing {', '.join(group.id for group in chosen)}. That can take minutes.")
    remove(chosen)
    if json:
        print_json(removed)
    else:
        count = sum(len(each["instances"]) for each in removed)
        print(f"Removed {count} instance(s) and {len(removed)} security group(s).")


def _reason_to_keep(group: InstanceGroup) -> str | None:
    if group.keys.in_use():
        return "in use"
    mine = group.keys.exist() or group.tags.get("owner") == owner()
    return None if mine else f"{group.tags.get('owner')}'s"


def _regions(named: list[str] | None) -> list[str]:
    configured = aws.session().region_name
    if named and "all" in named:
        with aws.explaining("list the regions"):
            found = aws.client("ec2", configured or "us-east-1").describe_regions()["Regions"]
        return sorted(each["RegionName"] for each in found)
    try:
        regions = (
            set(map(parse_region, named)) if named else {configured, *known_regions()} - {None}
        )
    except ValueError as error:
        raise UsageError(f"--region: {error}") from None
    if not regions:
        raise UsageError("No AWS region is configured. Name one, or all, with --region.")
    return sorted(regions)


def _find(regions: list[str]) -> list[InstanceGroup]:
    return [
        group for region in regions for group in find_instance_groups(aws.client("ec2", region))
    ]


def _show(groups: list[dict[str, Any]], json: bool, otherwise: str) -> None:
    if json:
        print_json(groups)
        return
    rows: list[list[object]] = [
        [
            *(group[key] for key in ("id", "region", "owner", "expires")),
            "in use" if group["in_use"] else "kept" if group["kept"] else None,
            *(instance.get(key) for key in ("id", "type", "state", "address")),
        ]
        for group in groups
        for instance in group["instances"] or [{"state": "only its security group is left"}]
    ]
    headers = ["Id", "Region", "Owner", "Ends", "Use", "Instance", "Type", "State", "Address"]
    console().print(table(headers, rows) if rows else otherwise)
