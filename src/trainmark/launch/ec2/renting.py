"""Instances that are ready for SSH: new ones, or kept ones."""

import hashlib
import secrets
import subprocess
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from trainmark.core.errors import RunError, UsageError
from trainmark.core.options import options_of
from trainmark.core.specs.base import Spec
from trainmark.core.specs.cloud import CloudOptions
from trainmark.launch import aws
from trainmark.launch.ec2 import inventory
from trainmark.launch.ec2.inventory import Rental, find_rentals, owner, remove
from trainmark.launch.ec2.starting import choose_image, login_user, start_instances
from trainmark.launch.ssh import explained, ssh_command

READY_SECONDS = 600.0
# systemd refuses logins in the last five minutes before a shutdown.
_LEAST_LEFT = timedelta(minutes=10)
_TIME_TO_SAVE = timedelta(minutes=5)


def shape(spec: Spec) -> str:
    """Equal for Specs that the same instances can serve."""
    names = [each.name for each in options_of(CloudOptions) if each.needs or each.name == "ec2"]
    return hashlib.sha256(repr([getattr(spec, name) for name in names]).encode()).hexdigest()[:16]


def rent(spec: Spec, tell: Callable[[str], None]) -> Rental:
    """Claimed for this command. If they never become ready, they are removed."""
    ec2 = aws.client("ec2", spec.region)
    if spec.keep and (kept := _kept(ec2, spec)):
        tell(f"Using the kept instances of {kept.id}, which end at {kept.tags['expires']}")
        return kept
    name, action = secrets.token_hex(6), f"start {spec.ec2} in {ec2.meta.region_name}"
    with aws.explaining(action):
        image = choose_image(ec2, spec)
    expires = _moment(timedelta(minutes=spec.ec2_minutes))
    tags = {"id": name, "owner": owner(), "expires": expires, "user": login_user(image)}
    rental = Rental(ec2, name, tags | ({"kept": shape(spec)} if spec.keep else {}))
    try:
        tell(f"Starting {spec.count} × {spec.ec2} as {name}, until {expires} at the latest")
        with aws.explaining(action):
            start_instances(rental, spec, image)
        _await_ssh(rental, spec)
    except BaseException:
        rental.keys.release()
        try:
            tell(f"Removing {name}")
        finally:  # also when there is no terminal left to tell
            remove([rental])
        raise
    return rental


def _moment(ahead: timedelta) -> str:
    return (datetime.now(timezone.utc) + ahead).isoformat(timespec="seconds")


def _kept(ec2: Any, spec: Spec) -> Rental | None:
    for rental in find_rentals(ec2):
        fits = rental.tags.get("kept") == shape(spec) and len(rental.running) == spec.count
        if fits and rental.keys.exist() and rental.tags["expires"] > _moment(_LEAST_LEFT):
            if not rental.keys.claim():  # two runs at once would slow each other down
                raise UsageError(f"Another command is using the kept instances of {rental.id}.")
            return rental
    return None


def hosts(rental: Rental) -> tuple[str, ...]:
    return tuple(each.get("PublicIpAddress") or each["PrivateIpAddress"] for each in rental.running)


def ssh_options(rental: Rental, spec: Spec) -> tuple[str, ...]:
    """ssh takes the first value: the user's may change the login, but not the host key's check."""
    return (*rental.keys.ssh_options(), *spec.ssh_option, f"User={rental.tags['user']}")


def runs_end(rental: Rental) -> float:
    """A run is stopped in order at this time, rather than cut off by the shutdown."""
    return (datetime.fromisoformat(rental.tags["expires"]) - _TIME_TO_SAVE).timestamp()


def facts(rental: Rental, spec: Spec) -> dict[str, object]:
    first = rental.running[0]
    return {
        "cloud": "AWS",
        "region": rental.region,
        "zone": first["Placement"]["AvailabilityZone"],
        "instance_type": first["InstanceType"],
        "ami": first["ImageId"],
        "spot": spec.spot,
    }


def require_running(rental: Rental, spec: Spec) -> None:
    rental.refresh()
    states = [each["State"]["Name"] for each in rental.instances.values()]
    if states.count("running") + states.count("pending") < spec.count:
        causes = f"their time limit is {rental.tags['expires']} (--ec2-minutes)"
        causes += ", and EC2 may take spot instances back" if spec.spot else ""
        raise RunError(f"Not all the instances of {rental.id} are still running: {causes}.")


def _await_ssh(rental: Rental, spec: Spec) -> None:
    deadline, why = time.monotonic() + READY_SECONDS, "They did not boot."
    ready: set[str] = set()
    while True:
        require_running(rental, spec)
        for host in [host for host in hosts(rental) if host not in ready]:
            if refusal := _refusal(host, ssh_options(rental, spec)):
                why = f"{host}: {refusal}"
                break
            ready.add(host)
        if len(ready) >= spec.count:
            return
        if time.monotonic() > deadline:
            raise RunError(
                f"The instances could not be reached within {READY_SECONDS:g} s. {why}\n"
                f"Is your address in --ssh-from {','.join(spec.ssh_from)}? The AMI must run "
                f"cloud-init; if its user is not {rental.tags['user']}, add --ssh-option User=NAME."
            )
        time.sleep(inventory.POLL_SECONDS)


def _refusal(host: str, options: tuple[str, ...]) -> str | None:
    """The shell that it starts finds no input, and ends."""
    command = ssh_command(host, options)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    last_words = explained(done.stderr.strip().rpartition("\n")[2], options).partition("\n")[0]
    return (last_words or f"ssh ended with status {done.returncode}.") if done.returncode else None
