"""The network interface on which a job's ranks listen."""

import ipaddress
import socket
from collections.abc import Mapping

import psutil

from trainmark.core.errors import UsageError
from trainmark.core.specs.distributed import FILE_RENDEZVOUS, DistributedSpec


def interface_variables(spec: DistributedSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """Left alone, Gloo listens wherever the host's name leads, even for a job on one host."""
    loopback = _interface_with("127.0.0.1")
    address = spec.rendezvous or FILE_RENDEZVOUS
    if spec.hosts_count == 1 or address.startswith(FILE_RENDEZVOUS):
        return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if "GLOO_SOCKET_IFNAME" in inherited:
        return {}
    try:
        family, *_, target = socket.getaddrinfo(*spec.rendezvous_address)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this only looks up the route
            own = probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"There is no route to the rendezvous, {address}: {error}") from None
    return {
        "GLOO_SOCKET_IFNAME": loopback
        if ipaddress.ip_address(own).is_loopback
        else _interface_with(own)
    }


def _interface_with(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise UsageError(f"No network interface has the address {address}. Is it up?")
